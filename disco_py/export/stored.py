"""A written graph model, read back and run with NumPy. Nothing here knows how it was made."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from disco_py.export.layout import MODEL_FILE

Array: TypeAlias = NDArray[Any]


class StoredGraph:
    def __init__(self, folder: Path) -> None:
        self.description = json.loads((folder / MODEL_FILE).read_bytes())
        self.nodes = self.description["modelTopology"]["node"]
        self.inputs = {
            name: [int(dim["size"]) for dim in info["tensorShape"]["dim"]]
            for name, info in self.description["signature"]["inputs"].items()
        }
        self.outputs = list(self.description["signature"]["outputs"])
        (group,) = self.description["weightsManifest"]
        content = bytearray()
        for name in group["paths"]:
            content += (folder / name).read_bytes()
        self.weights: dict[str, Array] = {}
        offset = 0
        for spec in group["weights"]:
            dtype = spec.get("quantization", spec)["dtype"]
            flat = np.frombuffer(content, dtype, math.prod(spec["shape"]), offset)
            self.weights[spec["name"]] = flat.reshape(spec["shape"])
            offset += flat.nbytes

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        values = {**self.weights, **inputs}
        for node in self.nodes:
            if node["op"] not in ("Const", "Placeholder"):
                attrs = {key: next(iter(value.values())) for key, value in node["attr"].items()}
                with np.errstate(all="ignore"):  # what is not finite shows in the result
                    result = _apply(node["op"], [values[name] for name in node["input"]], attrs)
                # NumPy has widened any float16 weight that met another operand.
                values[node["name"]] = result.astype("f4" if result.dtype.kind == "f" else "i4")
        return {name: values[name] for name in self.outputs}


def _apply(op: str, inputs: list[Array], attrs: Mapping[str, Any]) -> Array:
    """An operation as TensorFlow defines it."""
    match op, inputs:
        case "Cast", [x]:
            return x.astype("f4" if attrs["DstT"] == "DT_FLOAT" else "i4")
        case "ConcatV2", [*parts, axis]:
            return np.concatenate(parts, int(axis))
        case (("Mean" | "Sum"), [x, axes]):
            reduce = x.mean if op == "Mean" else x.sum
            return np.asarray(reduce(tuple(axes), keepdims=attrs["keep_dims"]))
        case "Slice", [x, begin, size]:
            stops = (None if n == -1 else at + n for at, n in zip(begin, size, strict=True))
            return x[tuple(map(slice, begin, stops))]
        case "StridedSlice", [x, begin, end, strides]:
            starts, ends = _unmasked(begin, attrs["begin_mask"]), _unmasked(end, attrs["end_mask"])
            return x[tuple(map(slice, starts, ends, strides))]
        case (("MatMul" | "BatchMatMulV2"), [a, b]):
            a = a.mT if attrs.get("transpose_a") or attrs.get("adj_x") else a
            b = b.mT if attrs.get("transpose_b") or attrs.get("adj_y") else b
            return np.asarray(a @ b.astype("f4", copy=False))
    return np.asarray(_WITHOUT_ATTRIBUTES[op](*inputs))


def _unmasked(bounds: Array, mask: str) -> list[int | None]:
    return [None if int(mask) >> axis & 1 else bound for axis, bound in enumerate(bounds)]


def _softmax(x: Array) -> Any:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


_WITHOUT_ATTRIBUTES: dict[str, Callable[..., Any]] = {
    "AddV2": np.add,
    "Cos": np.cos,
    "Erf": np.vectorize(math.erf),
    "Exp": np.exp,
    "GatherV2": lambda table, ids, axis: table[(slice(None),) * int(axis) + (ids,)],
    "Log": np.log,
    "Maximum": np.maximum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "RealDiv": np.divide,
    "Relu": lambda x: np.maximum(x, 0),
    "Reshape": np.reshape,
    "Rsqrt": lambda x: x**-0.5,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sin": np.sin,
    "Softmax": _softmax,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tanh": np.tanh,
    "Transpose": np.transpose,
}
