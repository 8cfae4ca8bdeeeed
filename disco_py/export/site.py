"""A model as a static site: the graph, its tokenizer, `disco.js` and the prompting page."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from disco_py.errors import DiscoError, suggest
from disco_py.export import parity, tensorflow_extra
from disco_py.export.graph import UnsupportedError
from disco_py.export.layout import FORMAT_VERSION, METADATA_KEY, is_export, is_export_file
from disco_py.export.optimize import optimize
from disco_py.export.stored import StoredGraph
from disco_py.export.tfjs import write_description, write_graph_model
from disco_py.export.trace import reference_logits, trace_decoder
from disco_py.files import PathLike, folder_atomic, require_empty
from disco_py.model.store import Model, load_model
from disco_py.web import PUBLIC_FILES, assets

DTYPES = ("float16", "float32")
FORMATS = ("tfjs", "saved-model")


def export_model(
    model: Model | PathLike,
    out: PathLike,
    *,
    dtype: str | None = None,
    title: str = "",
    format: str = "tfjs",
    via_converter: bool = False,
) -> Path:
    """Write the site to `out`, which must be new, empty, or an earlier export and nothing else.

    `dtype` is how the weights are stored (float16 by default), and `title` heads the page. The
    result is checked against PyTorch, and `model` is left as it was. With the tensorflow extra,
    `via_converter` takes the graph through the official converter, and the format "saved-model"
    writes a float32 TensorFlow SavedModel instead of a site.
    """
    for name, value, valid in (("dtype", dtype or "float16", DTYPES), ("format", format, FORMATS)):
        if value not in valid:
            raise DiscoError(f'{name} cannot be "{value}". {suggest(value, valid)}')
    folder = Path(out)
    _check_replaceable(folder)
    if format == "tfjs":
        _export_site(model, folder, dtype or "float16", title, via_converter)
    elif via_converter or dtype == "float16":
        option = "--via-converter" if via_converter else "--dtype float16"
        raise DiscoError(f"{option} is for a site. Leave out either it or --format saved-model.")
    else:
        _export_saved_model(model, folder)
    return folder


def check_exportable(model: Model) -> None:
    """Raise DiscoError unless a model of this architecture exports, and then matches PyTorch.

    The time goes with the number of layers, so a small model can stand in for a large one.
    """
    with tempfile.TemporaryDirectory() as scratch:
        _write_checked_graph(model, Path(scratch))


def _export_site(
    source: Model | PathLike, folder: Path, dtype: str, title: str, via_converter: bool
) -> None:
    code = assets("export")
    if via_converter:
        tensorflow_extra.require_extra("--via-converter", "tensorflowjs")
    model = load_model(source)
    with folder_atomic(folder) as draft:
        if via_converter:
            with _graph_for_tensorflow(model, title) as graph:
                tensorflow_extra.convert(graph, draft, dtype)
        else:
            _write_checked_graph(model, draft, title, float16=dtype == "float16")
        model.tokenizer.save(draft)
        for name in PUBLIC_FILES:
            shutil.copyfile(code / name, draft / name)
        _check_replaceable(folder)  # again: the first look was seconds ago


def _export_saved_model(source: Model | PathLike, folder: Path) -> None:
    tensorflow_extra.require_extra("--format saved-model", "tensorflow")
    require_empty(folder, "a SavedModel")
    model = load_model(source)
    with folder_atomic(folder) as draft, _graph_for_tensorflow(model) as graph:
        tensorflow_extra.write_saved_model(graph, draft)
        model.tokenizer.save(draft)
        require_empty(folder, "a SavedModel")


@contextmanager
def _graph_for_tensorflow(model: Model, title: str = "") -> Iterator[Path]:
    tensorflow_extra.check_size(model.module.num_parameters())
    with tempfile.TemporaryDirectory() as scratch:
        _write_checked_graph(model, Path(scratch), title)
        yield Path(scratch)


def _write_checked_graph(
    model: Model, folder: Path, title: str = "", *, float16: bool = False
) -> None:
    try:
        write_graph_model(optimize(trace_decoder(model.module)), folder, float16=float16)
    except UnsupportedError as error:
        raise DiscoError(
            f"This {model.module.config.model_type} model cannot be exported: it uses {error}. "
            "GPT-2 and Llama models can be."
        ) from None
    stored = StoredGraph(folder)
    ids = parity.probe_ids(model.module.config.vocab_size, model.context_length)
    logits = parity.last_logits(stored.run, stored.inputs, ids)
    parity.check_parity(logits, reference_logits(model.module, ids), float16=float16)
    metadata = {
        "version": FORMAT_VERSION,
        "title": title,
        "contextLength": model.context_length,
        "parameters": model.module.num_parameters(),
        "vocabularySize": model.tokenizer.vocab_size,
        "bosId": model.tokenizer.bos_id,
        "eosId": model.tokenizer.eos_id,
        "probe": parity.describe_probe(ids, logits),
    }
    write_description(
        stored.description | {"userDefinedMetadata": {METADATA_KEY: metadata}}, folder
    )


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
