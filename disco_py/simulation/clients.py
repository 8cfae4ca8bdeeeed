"""A process that runs several participants, so that they share one copy of torch."""

import logging
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from disco_py.processes import answer_requests


def _jobs() -> dict[str, Callable[..., Any]]:
    from disco_py.data import reopen
    from disco_py.participant.join import Participant, Terms
    from disco_py.participant.remote import Remote
    from disco_py.protocol.layout import Vector
    from disco_py.protocol.scores import Score
    from disco_py.runs.folder import read_tokenizer
    from disco_py.training.learner import Learner

    logging.getLogger("disco_py.participant").setLevel(logging.ERROR)  # the aggregator says it all
    compute = ThreadPoolExecutor(1)

    class TurnTaker(Learner):
        """All torch work runs on one thread, at full speed and with one set of buffers."""

        def __init__(self, *arguments: Any) -> None:
            compute.submit(super().__init__, *arguments).result()

        def train(
            self, weights: Vector, round: int, go_on: Callable[[int], bool]
        ) -> tuple[Vector, Score]:
            return compute.submit(super().train, weights, round, go_on).result()

        def judge(self, weights: Vector) -> tuple[Score, float]:
            return compute.submit(super().judge, weights).result()

    def run(invite: str, folder: str, device: str, clients: list[dict[str, Any]]) -> None:
        tokenizer = read_tokenizer(Path(folder))
        participants = [
            Participant(
                Remote(invite),
                reopen(client["data"], tokenizer),
                Terms(allow_unmasked=True),  # the data is all the caller's own
                client["seed"],
                device=device,
                seats=Path(folder, "state", "seats"),
                make_learner=TurnTaker,
            )
            for client in clients
        ]
        threads = ThreadPoolExecutor(len(participants))
        running = [threads.submit(participant.run, retry_for=60) for participant in participants]
        for finished in wait(running, return_when=FIRST_EXCEPTION).done:
            finished.result()

    return {"run": run}


if __name__ == "__main__":
    answer_requests(_jobs)
