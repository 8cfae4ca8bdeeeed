import itertools
import json
from contextlib import ExitStack

import pytest

import disco_py
from disco_py.aggregator.worker import Worker
from disco_py.task.bpe import demo_documents

from .sockets import Command
from .world import LAYOUT, tiny_task


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """`disco_py.serve` into `tmp_path`, with a stand-in for the worker that needs torch."""

    def publish(self, folder, checkpoint):
        for name in ("model/config.json", "web/model.json", "state/published"):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text("{}")

    def start(*tasks, layout=LAYOUT, **options):
        monkeypatch.setattr(Worker, "describe", lambda *arguments: layout)
        server = disco_py.serve(list(tasks or [tiny_task()]), tmp_path, **{"port": 0, **options})
        return servers.enter_context(server)

    monkeypatch.setattr(Worker, "publish", publish)
    with ExitStack() as servers:
        yield start


@pytest.fixture
def launch(tmp_path):
    numbers, commands = itertools.count(), []

    def start(*arguments, **options):
        commands.append(Command(tmp_path / f"{next(numbers)}.log", *arguments, **options))
        return commands[-1]

    yield start
    for command in commands:
        command.kill()
        command.wait()


@pytest.fixture
def task_file(tmp_path):
    def write(task):
        (path := tmp_path / f"{task.id}.json").write_text(task.model_dump_json())
        return path

    return write


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    """Three files of different English."""
    paths = [tmp_path_factory.mktemp("texts") / f"site-{index}.jsonl" for index in range(3)]
    for index, path in enumerate(paths):
        rows = [json.dumps({"text": text}) for text in demo_documents()[index::3]]
        path.write_text("\n".join(rows))
    return paths
