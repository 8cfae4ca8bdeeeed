"""The one table from PyTorch's operations to TensorFlow's.

An entry takes the shape and type that PyTorch gave the result, then the operation's own arguments
with nodes in place of tensors. It need only be right: `optimize` makes the graph fast.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from disco_py.export import graph as g
from disco_py.export.graph import FLOAT, INT, Node, UnsupportedError, elementwise


class Result(NamedTuple):
    shape: g.Shape
    dtype: g.DType


def lower(traced: fx.Graph, arguments: Mapping[str, Node]) -> list[Node]:
    """The outputs of `traced`, given a node for each of its placeholders by name."""
    values: dict[fx.Node, Any] = {}
    for node in traced.nodes:
        if node.op == "placeholder":
            values[node] = arguments.get(node.name)
        elif isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool):
            values[node] = str(node.meta["val"])  # only ever a length, which Result holds too
        elif node.op != "output" and not _is_check(node):
            values[node] = _lower_call(node, values)
    return list(fx.map_arg(traced.output_node().args, values.__getitem__)[0])  # type: ignore[arg-type]


def describe(tensor: torch.Tensor) -> Result:
    if tensor.dtype not in _DTYPES:
        raise UnsupportedError(f"tensors of type {tensor.dtype}")
    dims = map(str, tensor.shape)  # int() would pin a symbolic length to its example
    return Result(tuple(int(dim) if dim.isdigit() else dim for dim in dims), _DTYPES[tensor.dtype])


def _is_check(node: fx.Node) -> bool:
    return "assert" in str(node.target) or "sym_constrain" in str(node.target)


def _lower_call(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.target is operator.getitem:
        return operator.getitem(*args)
    name = str(getattr(node.target, "overloadpacket", node.target)).removeprefix("aten.")
    if name not in TABLE:
        raise UnsupportedError(f"the operation {name}")
    example = node.meta["val"]
    result = describe(example if isinstance(example, torch.Tensor) else example[0])
    try:
        return TABLE[name](result, *args, **kwargs)
    except (TypeError, ValueError):  # an argument that the entry does not take
        raise UnsupportedError(f"this form of the operation {name}") from None


def _same(_: Result, x: Node, *args: object, **kwargs: object) -> Node:
    return x


def _cast(out: Result, x: Node, *args: object, **kwargs: object) -> Node:
    return g.cast(x, out.dtype)


def _reshape(out: Result, x: Node, *args: object) -> Node:
    return g.reshape(x, out.shape)


def _elementwise(op: str) -> Callable[..., Node]:
    def entry(out: Result, *operands: Node | float) -> Node:
        return elementwise(
            op, *(g.cast(x, out.dtype) if isinstance(x, Node) else x for x in operands)
        )

    return entry


def _dropout(_: Result, x: Node, share: float, train: bool) -> Node:
    if train and share:
        raise UnsupportedError("dropout")
    return x


def _expand(out: Result, x: Node, *args: object) -> Node:
    # wasm copies whole blocks in ConcatV2, and single values in Tile.
    x = g.reshape(x, (1,) * (len(out.shape) - len(x.shape)) + x.shape)
    for axis, (old, new) in enumerate(zip(x.shape, out.shape, strict=True)):
        if old != new and axis == len(out.shape) - 1:
            x = elementwise("Mul", x, g.const(np.ones(int(new)), x.dtype))
        elif old != new:
            x = g.concat([x] * int(new), axis, new)
    return x


def _cat(out: Result, parts: Sequence[Node], axis: int = 0) -> Node:
    return g.concat([part for part in parts if 0 not in part.shape], axis, out.shape[axis])


def _slice(out: Result, x: Node, axis: int = 0, start: int = 0, end: int = 2**63 - 1) -> Node:
    length = x.shape[axis]
    if out.shape == x.shape:
        return x
    if isinstance(length, int):
        start = slice(start, end).indices(length)[0]
    elif start < 0 and start != -int(out.shape[axis]):
        raise UnsupportedError("a slice that is counted from a variable end")
    return g.narrow(x, axis, start, int(out.shape[axis]))


def _split(_: Result, x: Node, size: int, axis: int = 0) -> list[Node]:
    length = int(x.shape[axis])
    return [g.narrow(x, axis, at, min(size, length - at)) for at in range(0, length, size)]


def _embedding(out: Result, table: Node, ids: Node, *args: object) -> Node:
    return g.reshape(g.gather(table, g.reshape(ids, (_product(ids.shape),)), 0), out.shape)


def _linear(out: Result, x: Node, weight: Node, bias: Node | None = None) -> Node:
    rows = g.reshape(x, (_product(x.shape[:-1]), x.shape[-1]))
    y = g.matmul(rows, g.transpose(weight))
    return g.reshape(elementwise("AddV2", y, bias) if bias else y, out.shape)


def _softmax(_: Result, x: Node, axis: int, dtype: object = None) -> Node:
    if axis not in (-1, len(x.shape) - 1):
        raise UnsupportedError("a softmax over an inner axis")
    return elementwise("Softmax", x)


def _mean(out: Result, x: Node, axes: Sequence[int], keepdim: bool = False) -> Node:
    return g.reshape(g.mean(x, axes), out.shape)


def _layer_norm(
    _: Result,
    x: Node,
    shape: Sequence[int],
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Node:
    return _native_layer_norm(_, x, shape, weight, bias, eps)[0]


def _native_layer_norm(
    _: Result, x: Node, shape: Sequence[int], weight: Node | None, bias: Node | None, eps: float
) -> list[Node]:
    axes = range(-len(shape), 0)
    centred = elementwise("Sub", x, mean := g.mean(x, axes))
    scale = elementwise("Rsqrt", _add(g.mean(_mul(centred, centred), axes), eps))
    y = _mul(centred, scale, weight) if weight else _mul(centred, scale)
    return [_add(y, bias) if bias else y, mean, scale]


def tanh_gelu(x: Node) -> Node:
    """(1 + tanh u) / 2 is sigmoid(2u), and on wasm only Sigmoid is vectorised."""
    scale = 2 * math.sqrt(2 / math.pi)
    square = elementwise("Mul", x, x)
    slope = elementwise("AddV2", elementwise("Mul", square, 0.044715 * scale), scale)
    return elementwise("Mul", x, elementwise("Sigmoid", elementwise("Mul", x, slope)))


def _gelu(_: Result, x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return tanh_gelu(x)
    erf = elementwise("Erf", elementwise("Mul", x, math.sqrt(0.5)))
    return elementwise("Mul", elementwise("Mul", x, 0.5), elementwise("AddV2", erf, 1.0))


def _sum(out: Result, x: Node, axes: Sequence[int] = (), keepdim: bool = False) -> Node:
    return g.reshape(g.reduce("Sum", x, axes or range(len(x.shape))), out.shape)


def _norm(out: Result, x: Node, order: int, axes: Sequence[int], keepdim: bool = False) -> Node:
    if order != 2:
        raise UnsupportedError("a norm other than the Euclidean")
    return elementwise("Sqrt", _sum(out, _mul(x, x), axes))


def _baddbmm(_: Result, x: Node, a: Node, b: Node, beta: float = 1, alpha: float = 1) -> Node:
    return _add(_mul(x, beta), _mul(g.matmul(a, b), alpha))


def _stack(out: Result, parts: Sequence[Node]) -> Node:
    return g.reshape(g.concat(parts, 0, math.prod(g.sizes(out.shape[:2]))), out.shape)


def _layer_norm_backward(
    _: Result,
    dy: Node,
    x: Node,
    shape: list[int],
    mean: Node,
    scale: Node,
    weight: Node,
    *rest: Any,
) -> list[Node]:
    axes, vector = range(-len(shape), 0), Result(tuple(shape), FLOAT)
    normal, inner = _mul(elementwise("Sub", x, mean), scale), _mul(dy, weight)
    along = _add(_mul(normal, g.mean(_mul(inner, normal), axes)), g.mean(inner, axes))
    rows = range(len(x.shape) - len(shape))
    dx = _mul(elementwise("Sub", inner, along), scale)
    return [dx, _sum(vector, _mul(dy, normal), rows), _sum(vector, dy, rows)]


def _gate_backward(dy: Node, gate: Node, reach: Node) -> Node:
    """Of x times `gate`, a sigmoid of some u(x). `reach` is x times the derivative of u."""
    return _mul(dy, _mul(gate, _add(_mul(elementwise("Sub", 1.0, gate), reach), 1.0)))


def _gelu_backward(_: Result, dy: Node, x: Node, approximate: str = "none") -> Node:
    if approximate != "tanh":
        raise UnsupportedError("the gradient of the exact GELU")
    scale = 2 * math.sqrt(2 / math.pi)
    slope = _add(_mul(x, x, 3 * 0.044715 * scale), scale)
    return _gate_backward(dy, tanh_gelu(x).inputs[1], _mul(x, slope))


def _softmax_backward(_: Result, dy: Node, y: Node, axis: int, dtype: object) -> Node:
    return _mul(y, elementwise("Sub", dy, g.reduce("Sum", _mul(dy, y), [axis])))


def _slice_backward(
    out: Result, dy: Node, sizes: object, axis: int, start: int, *rest: int
) -> Node:
    if out.shape == dy.shape:
        return dy
    after = int(out.shape[axis]) - start - int(dy.shape[axis])
    return g.pad(dy, axis, start, after)


def _embedding_backward(
    _: Result, dy: Node, ids: Node, height: int, unused: int, flag: bool
) -> Node:
    if unused >= 0:
        raise UnsupportedError("an embedding with a padding row")
    count = _product(ids.shape)
    return g.scatter(g.reshape(dy, (count, dy.shape[-1])), g.reshape(ids, (count, 1)), height)


def _mul(x: Node, *factors: Node | float) -> Node:
    for factor in factors:
        x = elementwise("Mul", x, factor)
    return x


def _add(a: Node, b: Node | float) -> Node:
    return elementwise("AddV2", a, b)


def _product(shape: g.Shape) -> g.Dim:
    dims = [dim for dim in shape if dim != 1]
    return "*".join(map(str, dims)) if -1 in g.sizes(shape) else math.prod(g.sizes(shape))


_DTYPES = {torch.float32: FLOAT, torch.int64: INT, torch.int32: INT}

TABLE: dict[str, Callable[..., Node | list[Node]]] = {
    **dict.fromkeys(["alias", "clone", "contiguous", "detach", "detach_"], _same),
    "lift_fresh_copy": _same,
    **dict.fromkeys(["to", "type_as", "_to_copy"], _cast),
    **dict.fromkeys(["view", "_unsafe_view", "reshape", "unsqueeze", "squeeze"], _reshape),
    "add": _elementwise("AddV2"),
    "sub": _elementwise("Sub"),
    "mul": _elementwise("Mul"),
    "div": _elementwise("RealDiv"),
    "pow": _elementwise("Pow"),
    "neg": _elementwise("Neg"),
    "rsqrt": _elementwise("Rsqrt"),
    "sin": _elementwise("Sin"),
    "cos": _elementwise("Cos"),
    "tanh": _elementwise("Tanh"),
    "sigmoid": _elementwise("Sigmoid"),
    "relu": _elementwise("Relu"),
    "silu": lambda _, x: elementwise("Mul", x, elementwise("Sigmoid", x)),
    "gelu": _gelu,
    "softmax": _softmax,
    "layer_norm": _layer_norm,
    "mean": _mean,
    "dropout": _dropout,
    "transpose": lambda _, x, a, b: g.transpose(x, a, b),
    "expand": _expand,
    "cat": _cat,
    "slice": _slice,
    "split": _split,
    "embedding": _embedding,
    "matmul": lambda _, a, b: g.matmul(a, b),
    "addmm": lambda _, bias, a, b: elementwise("AddV2", g.matmul(a, b), bias),
    "linear": _linear,
    # What training adds: gradients, the loss and the optimizers.
    **dict.fromkeys(["mm", "bmm"], lambda _, a, b: g.matmul(a, b)),
    "baddbmm": _baddbmm,
    "t": lambda _, x: g.transpose(x),
    "exp": _elementwise("Exp"),
    "log": _elementwise("Log"),
    "sqrt": _elementwise("Sqrt"),
    "reciprocal": lambda _, x: elementwise("RealDiv", 1.0, x),
    "rsub": lambda _, x, minuend: elementwise("Sub", minuend, x),
    "clamp_min": _elementwise("Maximum"),
    "sum": _sum,
    "linalg_vector_norm": _norm,
    "stack": _stack,
    "select": lambda out, x, axis, at: g.reshape(g.narrow(x, axis, at, 1), out.shape),
    "index_select": lambda _, x, axis, places: g.gather(x, places, axis),
    "arange": lambda out, *bounds, **options: g.const(np.arange(*bounds), out.dtype),
    "eye": lambda _, size, **options: g.const(np.eye(size), FLOAT),
    "_softmax": _softmax,
    "_softmax_backward_data": _softmax_backward,
    "native_layer_norm": _native_layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "gelu_backward": _gelu_backward,
    "silu_backward": lambda _, dy, x: _gate_backward(dy, elementwise("Sigmoid", x), x),
    "slice_backward": _slice_backward,
    "embedding_dense_backward": _embedding_backward,
}
