"""A process that runs several participants, so that they share one copy of torch."""

import logging
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from disco_py.processes import answer_requests

T = TypeVar("T")


def _jobs() -> dict[str, Callable[..., Any]]:
    from disco_py.data import Corpus, reopen
    from disco_py.participant.join import Participant, Terms
    from disco_py.participant.remote import Remote
    from disco_py.runs.folder import base_in, read_record, read_tokenizer
    from disco_py.training.learner import Learner, Setting, make_learner

    logging.getLogger("disco_py.participant").setLevel(logging.ERROR)  # the aggregator says it all
    compute = ThreadPoolExecutor(1)

    def in_turn(function: Callable[..., T]) -> Callable[..., T]:
        """All torch work runs on one thread, at full speed and with one set of buffers."""
        return lambda *arguments: compute.submit(function, *arguments).result()

    def run(invite: str, folder: str, device: str, clients: list[dict[str, Any]]) -> None:
        tokenizer = read_tokenizer(Path(folder))

        def turn_taker(setting: Setting, corpus: Corpus) -> Learner:
            own = replace(setting, ledger=Path(folder, "state", "privacy-ledger.json"))
            learner = in_turn(make_learner)(own, corpus)
            vars(learner).update(train=in_turn(learner.train), judge=in_turn(learner.judge))
            return learner

        participants = [
            Participant(
                Remote(invite),
                reopen(client["data"], tokenizer),
                Terms(allow_unmasked=True),  # the data is all the caller's own
                client["seed"],
                device=device,
                seats=Path(folder, "state", "seats"),
                make_learner=turn_taker,
                base=base_in(Path(folder), read_record(Path(folder))),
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
