"""`disco train`: the rounds of a task with one party and no network."""

import logging
import time

from disco_py.data import Data, ReadOptions, open_data
from disco_py.files import PathLike
from disco_py.model.device import choose_hardware
from disco_py.progress import Observer
from disco_py.protocol.messages import Phase, RoundMetrics, Status
from disco_py.protocol.scores import Score
from disco_py.runs.checkpoints import Checkpoint
from disco_py.runs.folder import Run, RunFolder
from disco_py.runs.publish import check_publishable, publish
from disco_py.task.registry import TaskLike, load_task
from disco_py.training.learner import Learner, Setting, make_learner

log = logging.getLogger(__name__)


def train(
    task: TaskLike,
    data: Data,
    out: PathLike,
    *,
    eval_data: Data | None = None,
    seed: int = 0,
    options: ReadOptions | None = None,
    device: str = "auto",
    dp_budget: float | None = None,
    observer: Observer | None = None,
) -> Run:
    """Train alone, and write `out/<task id>/`. The same call resumes a run that was cut short."""
    task, observer = load_task(task), observer or Observer()
    hardware = choose_hardware(device, task.training.precision)
    with RunFolder(out, task, seed, "train") as folder:
        reading = (task.data, folder.tokenizer, task.model.context_length)
        corpus = open_data(data, *reading, options)
        public = []
        if eval_data is not None:
            public = open_data(eval_data, *reading).sample(
                task.training.batch_size, task.training.eval_batches
            )
        setting = Setting(task, folder.tokenizer, seed, hardware, folder.base, folder.id, dp_budget)
        learner = make_learner(setting, corpus)
        check_publishable(learner.model, task)
        layout = folder.earlier.layout if folder.earlier else learner.layout
        _, checkpoint = folder.begin(layout, [corpus.identity])
        log.info("Training on %s (%s).", corpus, hardware)
        weights = _resume(learner, checkpoint).weights if checkpoint else layout.start(seed)

        def announce(phase: Phase, done: int) -> None:
            observer.status(task, Status(phase=phase, round=done, present=1, awaited=0), [])

        def go_on(steps: int) -> bool:
            observer.step(task, steps)
            return True

        for round in range(checkpoint.round + 1 if checkpoint else 1, task.federation.rounds + 1):
            announce("training", round - 1)
            started = time.monotonic()
            weights, score = learner.train(weights, round, go_on)
            held_out, scored = map(learner.trainer.objective.score, (learner.held_out, public))
            moments = learner.moments()
            notes = {"place": learner.place()}
            folder.checkpoints.stage(Checkpoint(round, {"weights": weights, **moments}, notes))
            score = Score() if task.privacy.dp else score  # it counts steps
            metrics = RoundMetrics.of(round, time.monotonic() - started, score, held_out, scored)
            folder.commit(metrics)
            observer.round(task, metrics)
        if not folder.published:
            announce("saving", task.federation.rounds)
            publish(folder.path, learner.with_weights(weights), task)
        return folder.result()


def _resume(learner: Learner, checkpoint: Checkpoint) -> Checkpoint:
    log.info("Resuming after round %d.", checkpoint.round)
    learner.seek(checkpoint.notes["place"])
    learner.restore({name: a for name, a in checkpoint.arrays.items() if name != "weights"})
    return checkpoint
