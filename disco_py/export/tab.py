"""The graph that a browser tab trains with: `step.py` traced, lowered, and cut into stages."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from disco_py.errors import DiscoError
from disco_py.export.graph import Graph, UnsupportedError, const, placeholder
from disco_py.export.layout import METADATA_KEY, MODEL_FILE
from disco_py.export.lower import describe, lower
from disco_py.export.optimize import simplify
from disco_py.export.stages import Stages
from disco_py.export.step import INTEGERS, Step
from disco_py.export.tfjs import node_names, write_description, write_graph_model
from disco_py.files import folder_atomic, read_json
from disco_py.model.store import Model
from disco_py.protocol.layout import Layout
from disco_py.task.schema import Task

FORMAT_VERSION = 1
EXAMPLE_ROWS = 3  # any count above 1 would do: tracing takes 0 and 1 for constants


def write_training_graph(model: Model, task: Task, layout: Layout, folder: Path) -> None:
    """Write a TensorFlow.js graph model to `folder`. It uses up `model`, a newly built one."""
    step = Step(model, task)
    try:
        graph = simplify(_trace(step))
    except UnsupportedError as error:
        raise DiscoError(f"Its model uses {error}, which a tab cannot run.") from None
    names, cutter = node_names(graph), Stages(graph)
    stages = cutter.cut(names)
    with folder_atomic(folder) as draft:
        write_graph_model(graph, draft, float16=False)
        metadata = {
            "version": FORMAT_VERSION,
            "layout": layout.model_dump(),
            "contextLength": task.model.context_length,
            "vocabularySize": model.tokenizer.vocab_size,
            "bosId": model.tokenizer.bos_id,
            "eosId": model.tokenizer.eos_id,
            "parameters": model.module.num_parameters(),
            "tile": step.tile,
            "download": sum(file.stat().st_size for file in draft.glob("*.bin")),
            "memory": cutter.memory(stages),
            "stages": {
                name: {
                    "inputs": [names[node] for node in stage.inputs],
                    "outputs": {output: names[node] for output, node in stage.outputs.items()},
                }
                for name, stage in stages.items()
            },
            "probe": _probe(model, task, layout),
        }
        description = read_json(draft / MODEL_FILE)
        write_description(description | {"userDefinedMetadata": {METADATA_KEY: metadata}}, draft)


def _trace(step: Step) -> Graph:
    """With tensors that have no content, and any number of rows in a batch."""
    mode = FakeTensorMode(shape_env=ShapeEnv())
    variable: Any = StatelessSymbolicContext(dynamic_sizes=[DimDynamic.DYNAMIC])
    rows: Any = mode.from_tensor(torch.empty(EXAMPLE_ROWS), symbolic_context=variable).shape[0]
    with mode:
        examples = {
            name: torch.empty(shape, dtype=torch.long if name in INTEGERS else torch.float32)
            for name, shape in step.inputs(rows).items()
        }
        inputs = {name: placeholder(*describe(example)) for name, example in examples.items()}
        examples |= {n: torch.empty(t.shape, dtype=t.dtype) for n, t in step.constants.items()}
    constants = [const(t.detach(), describe(t).dtype) for t in step.constants.values()]
    outputs: dict[str, Tensor] = {}

    def flat(*tensors: Tensor) -> list[Tensor]:
        for stage, named in step(dict(zip(examples, tensors, strict=True))).items():
            outputs.update({f"{stage}.{name}": tensor for name, tensor in named.items()})
        return list(outputs.values())

    traced = make_fx(flat, tracing_mode="symbolic")(*examples.values()).graph
    traced.eliminate_dead_code()
    arguments = [node.name for node in traced.find_nodes(op="placeholder")]
    nodes = lower(traced, dict(zip(arguments, [*inputs.values(), *constants], strict=True)))
    return Graph(inputs, dict(zip(outputs, nodes, strict=True)))


def _probe(model: Model, task: Task, layout: Layout) -> dict[str, Any]:
    """What PyTorch gives for one row at the start of seed 0. A tab tries its backend against it."""
    model.set_weights(layout.start(0))
    ids = torch.arange(1, task.model.context_length + 1) * 7919 % model.tokenizer.vocab_size
    logits = model.module(input_ids=ids[None], use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits[0, :-1], ids[1:])
    grads = torch.autograd.grad(loss, list(model.trainable().values()))
    norm = math.hypot(*(float(grad.double().norm()) for grad in grads))
    return {"ids": ids.tolist(), "loss": loss.item(), "norm": norm}
