"""The aggregator's torch work, in a process that exists only while there is some to do."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from disco_py.processes import Child, answer_requests
from disco_py.protocol.layout import Layout
from disco_py.protocol.scores import Score
from disco_py.task.base import Base
from disco_py.task.schema import Task
from disco_py.task.tokenizer import Tokenizer


class Worker:
    def __init__(self, task: Task) -> None:
        self.task = task.model_dump(mode="json")
        self.child: Child | None = None

    def start(self) -> Child:
        """Its imports take seconds, so start it ahead of need."""
        if self.child and self.child.process.poll() is not None:
            self.stop()
        child = self.child = self.child or Child(__name__)
        return child

    def stop(self) -> None:
        child, self.child = self.child, None
        if child:
            child.close()

    def describe(self, tokenizer: Tokenizer, base: Base) -> Layout:
        files = {name: content.decode() for name, content in tokenizer.files.items()}
        paths = {name: str(path) for name, path in base.items()}
        layout = self.start().ask("describe", task=self.task, files=files, base=paths)
        return Layout.model_validate(layout)

    def score(self, folder: Path, checkpoint: Path, data: Mapping[str, Any]) -> Score:
        paths = {"folder": str(folder), "checkpoint": str(checkpoint)}
        return Score(*self.start().ask("score", data=data, **paths))

    def publish(self, folder: Path, checkpoint: Path) -> None:
        self.start().ask("publish", folder=str(folder), checkpoint=str(checkpoint))

    def trace(self, folder: Path, out: Path) -> None:
        """Write the graph that browser tabs train with."""
        self.start().ask("trace", folder=str(folder), out=str(out))


def _jobs() -> dict[str, Callable[..., Any]]:
    from disco_py.data import Batch, reopen
    from disco_py.model.build import build_model
    from disco_py.model.device import choose_hardware
    from disco_py.model.store import Model
    from disco_py.runs.checkpoints import read_weights
    from disco_py.runs.folder import base_in, read_record, read_tokenizer
    from disco_py.runs.publish import check_publishable, publish
    from disco_py.training.objective import Objective

    models: dict[str, tuple[Task, Model]] = {}
    public: list[Batch] = []

    def build(folder: Path) -> tuple[Task, Model]:
        record, tokenizer = read_record(folder), read_tokenizer(folder)
        return record.task, build_model(record.task.model, tokenizer, base=base_in(folder, record))

    def load(folder: str, checkpoint: str) -> tuple[Task, Model]:
        if folder not in models:
            models[folder] = build(Path(folder))
        models[folder][1].set_weights(read_weights(Path(checkpoint)))
        return models[folder]

    def describe_job(task: dict[str, Any], files: dict[str, str], base: dict[str, str]) -> object:
        tokenizer = Tokenizer({name: content.encode() for name, content in files.items()})
        paths = {name: Path(path) for name, path in base.items()}
        checked = Task.model_validate(task)
        model = build_model(checked.model, tokenizer, base=paths)
        check_publishable(model, checked)
        return model.layout().model_dump()

    def score_job(folder: str, checkpoint: str, data: dict[str, Any]) -> object:
        task, model = load(folder, checkpoint)
        if not public:
            corpus = reopen(data, model.tokenizer)
            public.extend(corpus.sample(task.training.batch_size, task.training.eval_batches))
        hardware = choose_hardware("auto", task.training.precision)
        score = Objective(model.module, hardware).score(public)
        return score.total, score.tokens

    def publish_job(folder: str, checkpoint: str) -> None:
        task, model = load(folder, checkpoint)
        publish(Path(folder), model, task)

    def trace_job(folder: str, out: str) -> None:
        from disco_py.export.tab import write_training_graph

        task, model = build(Path(folder))
        write_training_graph(model, task, read_record(Path(folder)).layout, Path(out))

    return {
        "describe": describe_job,
        "score": score_job,
        "publish": publish_job,
        "trace": trace_job,
    }


if __name__ == "__main__":
    answer_requests(_jobs)
