"""The only code that imports TensorFlow: `python -m` this with COMMAND SOURCE OUT DTYPE.

SOURCE holds a float32 graph model as `tfjs` writes it. This runs in a process of its own, because
TensorFlow is noisy, is slow to give memory back, and can crash beside PyTorch.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import json_format

from disco_py.errors import DiscoError
from disco_py.export.layout import METADATA_KEY
from disco_py.export.parity import check_parity, last_logits
from disco_py.export.stored import StoredGraph

MATRIX = "matrix_"
"""Starts the names of the weights that the converter may round."""


def write_saved_model(graph: StoredGraph, out: Path) -> None:
    definition = json_format.ParseDict(graph.description["modelTopology"], tf.compat.v1.GraphDef())
    names = {name: MATRIX + name for name, value in graph.weights.items() if value.ndim > 1}
    specs = {}
    for node in definition.node:
        if node.op == "Const":
            node.attr["value"].tensor.tensor_content = graph.weights[node.name].tobytes()
        elif node.op == "Placeholder":
            shape = tf.TensorShape(node.attr["shape"].shape)
            specs[node.name] = tf.TensorSpec(shape, node.attr["dtype"].type, node.name)
        node.name = names.get(node.name, node.name)
        node.input[:] = [names.get(name, name) for name in node.input]

    def step(**inputs: Any) -> dict[str, Any]:
        wanted = [f"{name}:0" for name in graph.outputs]
        outputs = tf.graph_util.import_graph_def(definition, inputs, wanted, name="graph")
        return dict(zip(graph.outputs, outputs, strict=True))

    signature = tf.function(step, autograph=False).get_concrete_function(**specs)
    probe = graph.description["userDefinedMetadata"][METADATA_KEY]["probe"]
    logits = last_logits(lambda inputs: signature(**inputs), graph.inputs, probe["ids"])
    check_parity(logits[probe["tokens"]], np.array(probe["logits"]), float16=False)
    tf.saved_model.save(tf.Module(), str(out), signatures=signature)


def convert(graph: StoredGraph, out: Path, dtype: str) -> None:
    from tensorflowjs.converters import convert_tf_saved_model

    with tempfile.TemporaryDirectory() as saved_model:
        write_saved_model(graph, Path(saved_model))
        convert_tf_saved_model(
            saved_model,
            str(out),
            quantization_dtype_map={dtype: [f"*/{MATRIX}*"]} if dtype == "float16" else None,
            metadata=graph.description["userDefinedMetadata"],
        )


def main(command: str, source: str, out: str, dtype: str) -> None:
    graph = StoredGraph(Path(source))
    try:
        if command == "convert":
            convert(graph, Path(out), dtype)
        else:
            write_saved_model(graph, Path(out))
    except DiscoError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
