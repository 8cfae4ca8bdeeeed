"""Bounds on each connection, and what one connection cannot do to the others."""

import json
import socket
import threading
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import msgpack
import numpy as np
import pytest
from websockets.exceptions import InvalidStatus

import disco_py
from disco_py.aggregator import app, connection, listener
from disco_py.errors import DiscoError
from disco_py.participant.remote import Remote
from disco_py.protocol import messages as m
from disco_py.protocol.frames import CHUNK, MAX_FRAME, header
from disco_py.protocol.layout import Layout, TensorInfo

from .sockets import Client, eventually, get, greeted, token_of
from .world import Puller, tiny_task

LARGE = Layout(tensors=[TensorInfo(name="w", shape=[2000, 2000], spread=0.1)])
READY = header(m.Ready(models=[]))


def raw(server):
    return socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=10)


def is_closed(peer):
    with suppress(ConnectionResetError):
        return peer.recv(1) == b""
    return True


def test_several_tasks_run_on_one_port_and_end_in_their_own_time(serve):
    tasks = [tiny_task("first"), tiny_task("second", rounds=3)]
    server = serve(*tasks)
    registry = json.loads(get(server.url + "tasks.json", token_of(server.operator_url))[2])
    assert registry["version"] == 1
    assert [disco_py.Task.model_validate(task) for task in registry["tasks"]] == tasks
    ending = server.ending()
    for task in reversed(tasks):
        assert disco_py.fetch_task(server.invite(task.id)) == task
        for _ in range(2):
            Client(server.invite(task.id))
        assert next(ending) == task.id
        assert len(server.wait(task.id).metrics) == task.federation.rounds


@pytest.mark.parametrize(
    "frames",
    [
        [b"\xc1"],
        ["text"],
        [b""],
        [msgpack.packb({"v": 99})],
        [header(m.Synced())],
        [READY, header(m.Done())],
        [READY, header(m.Summand(attempt=1, sum="update"), 2**40)],
        [READY, header(m.Summand(attempt=1, sum="update"), 8), bytes(9)],
        [READY, bytes(MAX_FRAME + 1)],
    ],
)
def test_a_malformed_message_closes_only_its_connection(serve, frames):
    server = serve()
    waiting = Client(server.invite())
    refusal = pytest.raises(DiscoError, match=r"could not use a message|No connection")
    with refusal, greeted(server.invite()) as (channel, _):
        for frame in frames:
            channel.socket.send(frame)
        for _ in range(5):
            channel.receive(10)
    assert (Client(server.invite()).ended(), waiting.ended()) == (None, None)
    assert len(server.wait(timeout=60).metrics) == 2


def test_a_stranger_may_send_little_and_must_be_quick(serve, monkeypatch):
    monkeypatch.setattr(connection, "HELLO_SECONDS", 0.3)
    remote = Remote(serve().invite())
    with pytest.raises(DiscoError, match="at most 8192 bytes"), remote.connect() as channel:
        channel.socket.send(bytes(8193))
        channel.receive(10)
    with pytest.raises(DiscoError, match="took too long"), remote.connect() as channel:
        channel.receive(10)


def test_a_guest_that_never_gets_ready_is_closed(serve, monkeypatch):
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.3)
    with pytest.raises(DiscoError, match="took too long"), greeted(serve().invite()) as (peer, _):
        peer.receive(10)


@pytest.mark.parametrize("sent", [b"", b"GET / HTTP/1.1\r\nHost: x"])
def test_a_request_that_never_ends_is_closed(serve, monkeypatch, sent):
    monkeypatch.setattr(listener, "REQUEST_SECONDS", 0.2)
    with raw(serve()) as peer:
        peer.sendall(sent)
        assert is_closed(peer)


def test_connections_are_bounded_and_come_back_when_others_close(serve, monkeypatch):
    monkeypatch.setattr(listener, "MAX_CONNECTIONS", 3)
    server = serve()
    with ExitStack() as held:
        *_, extra = [held.enter_context(raw(server)) for _ in range(4)]
        extra.settimeout(5)
        assert is_closed(extra)
    eventually(lambda: not server.server.server_state.connections)
    assert get(server.url + "health")[0] == 200


def test_strangers_are_bounded_apart_from_participants(serve, monkeypatch):
    monkeypatch.setattr(app, "MAX_STRANGERS", 1)
    invite = serve().invite()
    with greeted(invite), greeted(invite), Remote(invite).connect():
        with pytest.raises(DiscoError, match="503") as refusal, Remote(invite).connect():
            pass
        assert isinstance(refusal.value.__context__, InvalidStatus)


def test_one_that_stops_reading_slows_no_one_and_is_cut_off(serve, monkeypatch):
    server = serve(tiny_task(masked=False, updates="lossless", rounds=3), layout=LARGE)
    pause, resume = threading.Event(), threading.Event()

    def after_a_round(message):
        if isinstance(message, m.Report) and not pause.is_set():
            pause.set()
            resume.wait(60)

    clients = [Client(server.invite(), stop=after_a_round), Client(server.invite())]
    assert pause.wait(60)
    with raw(server) as peer:
        # It asks for the whole model, 16 MB, and reads none of it.
        peer.sendall(
            b"GET /ws HTTP/1.1\r\nHost: x\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
        )
        assert b" 101 " in peer.recv(4096)
        hello = m.Hello(task="tiny", token=token_of(server.invite()), identity="deaf", floor=1)
        for frame in (header(hello), READY):
            peer.sendall(bytes([0x82, 0x80 | len(frame), 0, 0, 0, 0]) + frame)
        eventually(lambda: any(c.mid_payload for c in list(server.app.connections)))
        resume.set()
        assert [client.ended() for client in clients] == [None, None]
        assert [line.participants for line in server.wait(timeout=60).metrics] == [2, 2, 2]
        (deaf,) = eventually(lambda: len(server.app.connections) == 1 and server.app.connections)
        assert deaf.mid_payload
        monkeypatch.setattr(connection, "MAX_QUEUED", 1)
        monkeypatch.setattr(connection, "HELLO_SECONDS", 0.2)
        deaf.send(m.Sync())
        eventually(lambda: not server.app.connections)


def test_half_an_upload_counts_for_nothing_and_leaves_no_file(serve, tmp_path):
    server = serve(tiny_task(masked=False, updates="lossless", rounds=1), layout=LARGE)

    class Patient(Puller):
        def train(self, *arguments):
            eventually(lambda: len(server.hosts["tiny"].coordinator.admitted) == 3)
            return super().train(*arguments)

    def break_off(message):
        if isinstance(message, m.Collect) and message.sum == "update":
            summand = m.Summand(attempt=message.attempt, sum="update")
            quitter.channel.socket.send(header(summand, 4 * LARGE.size))
            for _ in range(8):
                quitter.channel.socket.send(np.full(CHUNK // 4, 1e6, "<f4").tobytes())
            return True

    quitter = Client(server.invite(), Patient(), stop=break_off)
    stayer, _ = (Client(server.invite(), Patient()) for _ in range(2))
    assert server.wait(timeout=60).metrics[0].participants == 2
    assert stayer.ended() is None
    np.testing.assert_allclose(stayer.party.model.weights, (LARGE.start(0) + 1) / 2, atol=1e-6)
    assert not list((tmp_path / "tiny/state").glob("tmp*"))
