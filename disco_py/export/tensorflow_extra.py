"""The outputs that need TensorFlow, each made from a graph model that was written directly."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

from disco_py.errors import DiscoError
from disco_py.export.layout import MODEL_FILE, shard_name
from disco_py.export.tfjs import write_description

MOST_PARAMETERS = 500e6
"""The weights are constants of one protocol buffer, which holds 2 GiB."""


def require_extra(option: str, package: str) -> None:
    if not importlib.util.find_spec(package):
        raise DiscoError(
            f"{option} needs the tensorflow extra. In disco-py's folder, and best in a new Python "
            "3.11 environment, run: pip install '.[tensorflow]'"
        )


def check_size(parameters: int) -> None:
    if parameters > MOST_PARAMETERS:
        raise DiscoError(
            f"This model has {parameters / 1e6:.0f} million parameters, and a SavedModel's graph "
            f"holds {MOST_PARAMETERS / 1e6:.0f} million. Use the default format."
        )


def write_saved_model(source: Path, out: Path) -> None:
    _work("save", source, out, "float32")


def convert(source: Path, out: Path, dtype: str) -> None:
    """Through a SavedModel and the official converter, and then named as our own graphs are."""
    _work("convert", source, out, dtype)
    description = json.loads((out / MODEL_FILE).read_bytes())
    # The converter drops the name of any tensor that has the same shape as another. The outputs
    # are then Identity, Identity_1 and so on, in the order of their names.
    inputs, outputs = (
        {info["name"]: info for info in description["signature"][side].values()}
        for side in ("inputs", "outputs")
    )
    names = sorted(json.loads((source / MODEL_FILE).read_bytes())["signature"]["outputs"])
    description["signature"] = {
        "inputs": {name.removesuffix(":0"): info for name, info in inputs.items()},
        "outputs": {
            name: outputs[f"Identity_{index}:0" if index else "Identity:0"]
            for index, name in enumerate(names)
        },
    }
    (group,) = description["weightsManifest"]
    for index, name in enumerate(group["paths"]):
        group["paths"][index] = shard_name(index, (out / name).read_bytes())
        (out / name).rename(out / group["paths"][index])
    write_description(description, out)


def _work(command: str, source: Path, out: Path, dtype: str) -> None:
    worker = [sys.executable, "-P", "-m", f"{__package__}.tensorflow_worker"]
    result = subprocess.run(
        [*worker, command, str(source), str(out), dtype], capture_output=True, errors="replace"
    )
    if result.returncode < 0:
        raise DiscoError(f"TensorFlow ended by signal {-result.returncode}. Is memory short?")
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2]
        raise DiscoError(f"TensorFlow failed: {reason}")
