"""Progress in the terminal: a bar for each task under a line for each round."""

from types import TracebackType
from typing import Self

from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from disco_py.cli.console import err, say
from disco_py.errors import printable
from disco_py.progress import Observer, describe_status
from disco_py.protocol.messages import RoundMetrics, Status
from disco_py.task.schema import Task


class Display(Observer):
    def __init__(self) -> None:
        self.progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TimeElapsedColumn(),
            TextColumn("{task.fields[doing]}", markup=False),
            console=err,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            disable=not err.is_terminal,
        )
        self.bars: dict[str, TaskID] = {}
        self.rounds: dict[str, int] = {}
        self.said: dict[str, str] = {}

    def status(self, task: Task, status: Status, awaited: list[str]) -> None:
        doing = printable(describe_status(task, status, awaited))
        self._update(task, status.round, doing=doing)
        if status.phase == "done":
            self.progress.update(self.bars[task.id], visible=False)
        # A log has no bar, so it gets the states that can last.
        lasting = status.phase in ("waiting", "saving")
        if lasting and not err.is_terminal and self.said.get(task.id) != doing:
            say(f"{task.id}: {doing}")
        self.said[task.id] = doing

    def busy(self, task: Task, doing: str) -> None:
        self._update(task, self.rounds.get(task.id, 0), doing=doing)

    def step(self, task: Task, steps: int) -> None:
        total = task.training.steps_per_round
        done = self.rounds.get(task.id, 0)
        self._update(task, done, steps / total, f"training: step {steps} of {total}")

    def round(self, task: Task, metrics: RoundMetrics) -> None:
        super().round(task, metrics)
        self._update(task, metrics.round)

    def _update(self, task: Task, done: int, part: float = 0, doing: str | None = None) -> None:
        rounds, self.rounds[task.id] = task.federation.rounds, done
        if task.id not in self.bars:
            self.bars[task.id] = self.progress.add_task(task.id, doing="")
        self.progress.update(
            self.bars[task.id],
            description=f"{task.id} {done}/{rounds}",
            total=rounds,
            completed=done + part,
            **({} if doing is None else {"doing": doing}),  # type: ignore[arg-type]
        )

    def __enter__(self) -> Self:
        if err.is_terminal:
            self.progress.start()
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        if err.is_terminal:
            self.progress.stop()
