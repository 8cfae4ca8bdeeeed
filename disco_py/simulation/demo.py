"""`disco demo`: a whole federation that needs no data and no network."""

from contextlib import AbstractContextManager

from disco_py.aggregator.server import Aggregator
from disco_py.files import PathLike
from disco_py.progress import Observer
from disco_py.runs.folder import Run
from disco_py.simulation.simulate import running_simulation
from disco_py.task.bpe import demo_documents
from disco_py.task.registry import TaskLike

CLIENTS = 3
PROMPT = "A class definition"


def demo(
    out: PathLike, task: TaskLike = "demo", *, seed: int = 0, observer: Observer | None = None
) -> Run:
    """Three participants train on different topics of Python's language reference."""
    with running_demo(out, task, seed=seed, observer=observer) as aggregator:
        return aggregator.wait()


def running_demo(
    out: PathLike, task: TaskLike = "demo", *, seed: int = 0, observer: Observer | None = None
) -> AbstractContextManager[Aggregator]:
    """The same in the background, with a dashboard, and open to browser tabs."""
    documents = [{"text": text} for text in demo_documents()]
    return running_simulation(task, documents, out, clients=CLIENTS, seed=seed, observer=observer)
