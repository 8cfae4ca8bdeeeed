"""From a reference, which is a folder or a Hub name with an optional `@revision`, to a folder.

Only whoever starts a run follows a reference. Participants are handed the resulting files, so a
task never makes them read a path or call a host.
"""

import os
from pathlib import Path

from disco_py.errors import DiscoError, suggest

WELL_KNOWN = (
    "openai-community/gpt2",
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)


def locate(reference: str, patterns: list[str], others: tuple[str, ...] = ()) -> Path:
    """A folder with the files that match `patterns`. `others` are more names to suggest."""
    folder = os.path.expanduser(reference)  # noqa: PTH111 (these two never raise)
    if os.path.isdir(folder):  # noqa: PTH112
        return Path(folder)

    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    repository, _, revision = reference.partition("@")
    try:
        with disable_progress_bars():
            return Path(
                snapshot_download(repository, revision=revision or None, allow_patterns=patterns)
            )
    except errors.RevisionNotFoundError:
        raise DiscoError(f'the repository has no revision "{revision}".') from None
    except errors.GatedRepoError:
        raise DiscoError("it is gated. Accept its terms, then run `hf auth login`.") from None
    except (OSError, errors.HFValidationError):
        beside = Path(repository[:200]).parent.glob(f"*/{patterns[0]}")
        names = [*others, *WELL_KNOWN, *(str(file.parent) for file in beside)]
        hint = (
            "Check the network connection." if repository in names else suggest(repository, names)
        )
        cause = "there is no such folder, and the Hugging Face Hub did not supply it."
        raise DiscoError(f"{cause} {hint}") from None
