"""A model as a static site: the graph, its tokenizer, `disco.js` and the prompting page."""

import shutil
from pathlib import Path

from disco_py.errors import DiscoError, suggest
from disco_py.export.graph import UnsupportedError
from disco_py.export.layout import FORMAT_VERSION, is_export, is_export_file
from disco_py.export.optimize import optimize
from disco_py.export.tfjs import write_graph_model
from disco_py.export.trace import trace_decoder
from disco_py.files import PathLike, folder_atomic
from disco_py.model.store import Model, load_model
from disco_py.web import PUBLIC_FILES, assets

DTYPES = ("float16", "float32")


def export_model(
    model: Model | PathLike, out: PathLike, *, dtype: str = "float16", title: str = ""
) -> Path:
    """Write the site to `out`, which must be new, empty, or an earlier export and nothing else.

    `dtype` is how the weights are stored, and `title` heads the page. `model` is left as it was.
    """
    if dtype not in DTYPES:
        raise DiscoError(f'dtype cannot be "{dtype}". {suggest(dtype, DTYPES)}')
    folder, code = Path(out), assets("export")
    _check_replaceable(folder)
    model = load_model(model)
    try:
        graph = optimize(trace_decoder(model.module))
    except UnsupportedError as error:
        raise DiscoError(
            f"This {model.module.config.model_type} model cannot be exported: it uses {error}. "
            "GPT-2 and Llama models can be."
        ) from None
    metadata = {
        "version": FORMAT_VERSION,
        "title": title,
        "contextLength": model.context_length,
        "parameters": model.module.num_parameters(),
        "vocabularySize": model.tokenizer.vocab_size,
        "bosId": model.tokenizer.bos_id,
        "eosId": model.tokenizer.eos_id,
    }
    with folder_atomic(folder) as draft:
        write_graph_model(graph, draft, float16=dtype == "float16", metadata=metadata)
        model.tokenizer.save(draft)
        for name in PUBLIC_FILES:
            shutil.copyfile(code / name, draft / name)
        _check_replaceable(folder)  # again: the first look was seconds ago
    return folder


def _check_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise DiscoError(f"{folder} is a file. Choose a folder for the export.")
    if folder.samefile("."):  # replacing it would leave the user's shell in a deleted folder
        raise DiscoError("An export cannot replace the current folder. Name one, as in --out site.")
    earlier = is_export(folder)
    for entry in sorted(folder.iterdir()):
        if not (earlier and entry.is_file() and is_export_file(entry.name)):
            raise DiscoError(
                f"{folder} holds {entry.name}, which is not part of an earlier export. "
                "Move it, or choose a new or empty folder."
            )
