"""How a run tells its caller what is going on."""

import logging

from disco_py.errors import plural
from disco_py.protocol.messages import RoundMetrics, Status
from disco_py.task.schema import Task

log = logging.getLogger(__name__)


class Observer:
    """Logs each round. Subclass it to see more; its methods may be called from any thread."""

    def status(self, task: Task, status: Status, awaited: list[str]) -> None:
        """The phase has changed, or who is awaited in it. Only an aggregator knows their names."""

    def busy(self, task: Task, doing: str) -> None:
        """This party is outside the rounds: loading, catching up or reconnecting."""

    def step(self, task: Task, steps: int) -> None:
        """This party has taken `steps` steps of the current round."""

    def round(self, task: Task, metrics: RoundMetrics) -> None:
        log.info("%s", describe_round(task, metrics))


def describe_round(task: Task, metrics: RoundMetrics) -> str:
    rounds = task.federation.rounds
    parts = [f"{task.id} {metrics.round:>{len(str(rounds))}}/{rounds}"]
    losses = {
        "loss": metrics.train_loss,
        "held-out": metrics.held_out_loss,
        "eval": metrics.eval_loss,
    }
    parts += [f"{name} {loss:.3f}" for name, loss in losses.items() if loss is not None]
    if metrics.bytes_up:
        parts.append(plural(metrics.participants, "participant"))
    if metrics.tokens:
        parts.append(f"{metrics.tokens_per_second:,.0f} tokens/s")
    if metrics.bytes_up:
        parts.append(f"{metrics.bytes_up / 1e6:.2f} MB up, {metrics.bytes_down / 1e6:.2f} down")
    return "  ".join(parts)


def describe_status(task: Task, status: Status, awaited: list[str]) -> str:
    if status.phase == "waiting":
        needed = task.federation.min_participants
        if status.present < needed:
            return f"waiting for participants: {status.present} of {needed} have joined"
        return f"waiting for more participants than the {status.present} that have joined"
    if not status.awaited:
        return status.phase
    who = ", ".join(awaited) if 0 < len(awaited) <= 3 else plural(status.awaited, "participant")
    return f"{status.phase}: waiting for {who}"
