"""`disco simulate`: the aggregator in this process, and its participants in a few others."""

import logging
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil

from disco_py.aggregator.listener import Address
from disco_py.aggregator.server import Aggregator, open_host
from disco_py.data import Corpus, Data, ReadOptions, open_data, present_sources
from disco_py.errors import DiscoError, plural
from disco_py.files import PathLike
from disco_py.processes import Child
from disco_py.progress import Observer
from disco_py.runs.folder import Run, RunFolder
from disco_py.task.registry import TaskLike, load_task

log = logging.getLogger(__name__)

MAX_CLIENTS = 1000
MAX_PROCESSES = 8


def simulate(task: TaskLike, data: Data, out: PathLike, **settings: Any) -> Run:
    """Run a whole federation, and write `out/<task id>/`. The same call resumes one cut short.

    `settings` are those of `running_simulation`.
    """
    with running_simulation(task, data, out, **settings) as aggregator:
        return aggregator.wait()


@contextmanager
def running_simulation(
    task: TaskLike,
    data: Data,
    out: PathLike,
    *,
    clients: int | None = None,
    eval_data: Data | None = None,
    seed: int = 0,
    options: ReadOptions | None = None,
    device: str = "auto",
    observer: Observer | None = None,
) -> Iterator[Aggregator]:
    """A federation in the background. Its aggregator serves its pages until the block ends.

    As many sources as `clients` go one to each. Otherwise the data is cut into equal parts.
    """
    task, sources = load_task(task), present_sources(data)
    eval_data = None if eval_data is None else present_sources(eval_data)
    if clients is None:
        clients = len(sources) if len(sources) > 1 else task.federation.min_participants
    if not 1 <= clients <= MAX_CLIENTS:
        raise DiscoError(f"The number of clients must be from 1 to {MAX_CLIENTS}, not {clients}.")
    if clients < task.federation.min_participants:
        task = load_task(task, overrides={"federation.min_participants": clients})
    processes, threads = _divide(clients)
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(RunFolder(out, task, seed, "simulate"))
        pool = cleanup.enter_context(ThreadPoolExecutor(processes))
        environment = {"OMP_NUM_THREADS": str(threads)}
        children = [Child("disco_py.simulation.clients", environment) for _ in range(processes)]
        for child in children:
            cleanup.callback(child.close)

        def read(source: Data) -> Corpus:
            return open_data(
                source, task.data, folder.tokenizer, task.model.context_length, options
            )

        if len(sources) == clients:
            corpora = [read(source) for source in sources]
        else:
            whole = read(sources)
            corpora = [whole.shard(index, clients) for index in range(clients)]
        log.info("Simulating %s; the first has %s.", plural(clients, "participant"), corpora[0])
        host = open_host(folder, eval_data, observer, cleanup, [c.identity for c in corpora])
        aggregator = cleanup.enter_context(Aggregator([host], Address(port=0), ExitStack()))
        jobs = [{"data": c.handle(), "seed": seed + index} for index, c in enumerate(corpora)]

        def run(index: int) -> None:
            try:
                where = {"invite": aggregator.invite(), "folder": str(folder.path)}
                children[index].ask("run", device=device, clients=jobs[index::processes], **where)
            except DiscoError as error:
                if not host.coordinator.done:
                    host.fail(error)
            children[index].close()

        for index in range(0 if host.coordinator.done else processes):
            pool.submit(run, index)
        yield aggregator


def _divide(clients: int) -> tuple[int, int]:
    """The processes, and threads in each, that finish a round soonest. Threads scale less well."""
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    processes = min(
        range(1, min(clients, cores, MAX_PROCESSES) + 1),
        key=lambda count: math.ceil(clients / count) / (cores // count) ** 0.8,
    )
    return processes, cores // processes
