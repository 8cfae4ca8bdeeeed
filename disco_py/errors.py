"""The one exception users are meant to see, and help with wording it."""

import difflib
from collections.abc import Iterable


class DiscoError(Exception):
    """A problem the user can fix. The message says what is wrong, where, and what to do."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence naming the valid name nearest to `name`, or all of them when none is near."""
    by_folded = {option.casefold(): option for option in valid}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    if not nearest and len(name) >= 2:
        nearest = [option for option in by_folded if name.casefold() in option]
    if nearest:
        return f'Did you mean "{by_folded[nearest[0]]}"?'
    if not by_folded:
        return "Nothing can be set here."
    return f"Choose from: {', '.join(by_folded.values())}."


def printable(text: str) -> str:
    """`text` without the control characters that would let it drive a terminal."""
    return text.translate(_CONTROLS)


_CONTROLS = {
    code: "\ufffd" for code in [*range(0x20), *range(0x7F, 0xA0)] if chr(code) not in "\n\t"
} | {ord("\r"): ""}


def explain(error: BaseException) -> str:
    """An error as a sentence. The operating system's come with the file they are about."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
