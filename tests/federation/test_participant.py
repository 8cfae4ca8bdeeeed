"""What a participant refuses from an aggregator, and how it rides out a lost one."""

import gzip
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve as websocket_server

import disco_py
from disco_py.errors import DiscoError
from disco_py.model.build import build_model
from disco_py.participant import remote
from disco_py.participant.seat import Seat
from disco_py.progress import describe_status
from disco_py.protocol import messages as m
from disco_py.protocol.frames import header
from disco_py.protocol.scores import Score

from .sockets import Client, eventually
from .world import LAYOUT, tiny_task


@pytest.fixture(scope="module")
def layout(tokenizer):
    return build_model(tiny_task().model, tokenizer).layout()


@pytest.fixture
def impostor(tokenizer, layout):
    """An aggregator that follows a script: for each connection, a task and frames to send."""

    def start(*script, answer=None, layout=layout):
        script = list(script)

        def files(connection, request):
            if answer and (response := answer(connection, request)):
                return response
            if content := tokenizer.files.get(request.path.rpartition("/")[2]):
                return connection.respond(200, content.decode())

        def talk(socket):
            task, *frames = script.pop(0)
            fields = {"run": "0" * 32, "seed": 0, "tokenizer": tokenizer.digests, "layout": layout}
            try:
                socket.recv()
                for frame in [header(m.Welcome(task=task.model_dump(), **fields)), *frames]:
                    socket.send(frame)
                while True:
                    socket.recv()
            except ConnectionClosed:
                pass

        server = servers.enter_context(
            websocket_server(talk, "127.0.0.1", 0, process_request=files, close_timeout=0.1)
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return f"http://127.0.0.1:{server.socket.getsockname()[1]}/#task=tiny&token=secret"

    with ExitStack() as servers:
        yield start


def changed(**fields):
    return disco_py.load_task(tiny_task(), overrides=fields)


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (tiny_task(masked=False), "secure aggregation off.*--allow-unmasked"),
        (tiny_task(min_participants=1), "one participant.*--allow-unmasked"),
        (
            changed(
                **{"model": {"preset": "gpt2", "context_length": 8192}, "training.batch_size": 4096}
            ),
            "GiB of memory",
        ),
    ],
)
def test_a_task_that_exposes_or_overwhelms_it_is_refused(impostor, texts, task, cause):
    with pytest.raises(DiscoError, match=cause):
        disco_py.join(impostor([task]), texts[0])


def test_a_model_that_is_not_the_tasks_is_refused(impostor, texts):
    with pytest.raises(DiscoError, match="not the one that its task gives"):
        disco_py.join(impostor([tiny_task()], layout=LAYOUT), texts[0])


def test_a_task_that_is_downgraded_mid_run_is_left(impostor, texts):
    again = header(m.Goodbye(reason="Back soon.", retry=True))
    invite = impostor([tiny_task()], [tiny_task(), again], [tiny_task(masked=False)])
    with pytest.raises(DiscoError, match=r"secure_aggregation was true and is now false"):
        disco_py.join(invite, texts[0], allow_unmasked=True)


TRAIN = [header(m.Use(model=m.START)), header(m.Train(attempt=1, round=1))]


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ([header(m.Weights(model=1, plan=None), 2**40)], "may be at most"),
        ([header(m.Weights(model=1, plan=None), 4), bytes(4)], "not of the task's size"),
        ([b"\xc1"], "not valid msgpack"),
        ([header(m.Done())], "before it was sent one"),
        (
            [*TRAIN, header(m.Collect(attempt=1, sum="sketch", parties=3, neighbours=[]))],
            "floor of 4",
        ),
        (
            [*TRAIN, header(m.Collect(attempt=1, sum="sketch", parties=4, neighbours=[]))],
            "without masks",
        ),
    ],
)
def test_it_leaves_an_aggregator_that_breaks_the_protocol(impostor, texts, frames, cause):
    invite = impostor([tiny_task()], [tiny_task(), *frames])
    with pytest.raises(DiscoError, match=f"Left the federation.*{cause}"):
        disco_py.join(invite, texts[0], min_participants=4)


@pytest.mark.parametrize("start", ["/ws", "/tasks"])
def test_it_follows_no_redirect(impostor, texts, start):
    paths = []

    def redirect(connection, request):
        paths.append(request.path)
        if request.path.startswith(start):
            response = connection.respond(302, "")
            response.headers["Location"] = "/elsewhere"
            return response

    with pytest.raises(DiscoError, match="302"):
        disco_py.join(impostor([tiny_task()], answer=redirect), texts[0], retry_for=0)
    assert "/elsewhere" not in paths


@pytest.mark.parametrize(("size", "cause"), [(2**21, "is over 1 MiB"), (10, "does not match")])
def test_a_swollen_or_swapped_tokenizer_is_refused(impostor, texts, monkeypatch, size, cause):
    def swap(connection, request):
        if request.path != "/ws":
            response = connection.respond(200, "")
            del response.headers["Content-Length"]
            response.headers["Content-Encoding"] = "gzip"
            response.body = gzip.compress(bytes(size))
            return response

    monkeypatch.setattr(remote, "MAX_DOWNLOAD", 2**20)
    with pytest.raises(DiscoError, match=cause):
        disco_py.join(impostor([tiny_task()], answer=swap), texts[0])


def test_missing_data_and_a_full_out_are_reported_before_it_connects(impostor, texts, tmp_path):
    paths = []
    invite = impostor(answer=lambda connection, request: paths.append(request.path))
    with pytest.raises(DiscoError, match="no such file"):
        disco_py.join(invite, tmp_path / "absent.txt")
    (tmp_path / "tiny/model/mine").mkdir(parents=True)
    with pytest.raises(DiscoError, match="not empty"):
        disco_py.join(invite, texts[0], out=tmp_path)
    assert paths == []


def test_it_outlives_its_aggregator_and_says_what_it_is_waiting_for(serve, layout, texts):
    class Watcher(disco_py.Observer):
        def busy(self, task, doing):
            said.append(doing)

    said, server = [], serve(tiny_task(rounds=3), layout=layout)
    with ThreadPoolExecutor() as pool:
        options = {"observer": Watcher(), "retry_for": 30}
        joined = pool.submit(disco_py.join, server.invite(), texts[0], **options)
        Client(server.invite(), Still(), stop=lambda message: isinstance(message, m.Report)).ended()
        server.close()
        eventually(lambda: "reconnecting to the aggregator" in said)
        again = serve(tiny_task(rounds=4), port=None)
        assert urlsplit(again.url).port == urlsplit(server.url).port
        other = Client(server.invite(), Still())
        result = joined.result(60)
    assert other.ended() is None
    assert (result.model.weights() == other.party.model.weights).all()
    assert result.after.loss < result.before.loss
    assert len(again.wait(timeout=60).metrics) == 4


def test_it_says_when_its_own_minimum_keeps_it_out(impostor, texts):
    class Watcher(disco_py.Observer):
        def status(self, *state):
            said.append(describe_status(*state))

    said, status = [], m.Status(phase="training", round=0, present=3, awaited=2)
    invite = impostor([tiny_task()], [tiny_task(), TRAIN[0], header(status), header(m.Done())])
    disco_py.join(invite, texts[0], min_participants=4, observer=Watcher())
    assert said == ["waiting for participants: 3 of 4 have joined"]


class Still:
    def train(self, weights, round, go_on):
        return weights.copy(), Score(1.0, 1)

    def judge(self, weights):
        return Score(), 1.0


def test_a_restart_finds_its_identity_and_place_and_a_twin_gets_its_own(tmp_path):
    first, twin = Seat(tmp_path, "run"), Seat(tmp_path, "run")
    first.save({"row": 7})
    first.close()
    again = Seat(tmp_path, "run")
    assert (again.identity, again.place) == (first.identity, {"row": 7})
    assert twin.identity != first.identity
    assert Seat(tmp_path, "another run").place is None


def test_a_seat_keeps_the_optimizers_moments_until_the_run_ends(tmp_path):
    seat = Seat(tmp_path, "run")
    seat.save_moments(3, lambda: {"muon.0": np.arange(4, dtype=np.float32)})
    seat.close()
    again = Seat(tmp_path, "run")
    assert again.moments()["muon.0"].tolist() == [0, 1, 2, 3]
    again.saved.paths()[-1].write_bytes(b"damaged")
    assert again.moments() == {}
    again.drop_moments()
    assert not again.saved.folder.exists()
