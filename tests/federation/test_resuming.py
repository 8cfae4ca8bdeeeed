"""Crashes, signals, full disks and damaged files lose at most the round in progress."""

import json
import resource
import signal

import psutil
import pytest

import disco_py
from disco_py.errors import DiscoError
from disco_py.protocol import messages as m
from disco_py.protocol.layout import Layout, TensorInfo
from disco_py.runs import checkpoints
from disco_py.runs.checkpoints import Checkpoints

from .sockets import Client, eventually, is_running, token_of
from .world import tiny_task

WIDE = Layout(tensors=[TensorInfo(name="w", shape=[500, 500], spread=0.1)])


def finish(server):
    clients = [Client(server.invite()) for _ in range(2)]
    run = server.wait(timeout=60)
    assert [client.ended() for client in clients] == [None, None]
    server.close()
    return run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def lines(tmp_path):
    return (tmp_path / "tiny/metrics.jsonl").read_text().splitlines()


def latest(folder):
    return Checkpoints(folder / "tiny/state").latest()


def test_kill_9_resumes_with_the_same_invitations_outer_state_and_metrics(
    serve, launch, task_file, tmp_path
):
    def task(rounds):
        return tiny_task(rounds=rounds, updates="lossless", outer_optimizer="nesterov")

    serve(task(10**4)).close()  # records the tiny model, which the command then resumes
    invites = [(tmp_path / "tiny/invite").read_text(), disco_py.issue_invitation(tmp_path, "a")]
    kept = []
    for _ in range(4):
        server = launch("serve", task_file(task(10**4)), "--out", tmp_path).says("Serving")
        assert lines(tmp_path)[: len(kept)] == kept
        clients = list(map(Client, invites))
        eventually(lambda server=server: server.text.count("tokens/s") >= 2)
        assert not any("torch" in part.path for part in psutil.Process(server.pid).memory_maps())
        server.kill()
        server.wait()
        assert all("No connection" in client.ended() for client in clients)
        assert latest(tmp_path).round >= len(kept) + server.text.count("tokens/s")
        kept = lines(tmp_path)[: latest(tmp_path).round]
        secrets = [*invites, (tmp_path / "tiny/operator").read_text()]
        assert not any(token_of(url) in server.text for url in secrets)
    rounds = len(kept) + 1
    assert [line.round for line in finish(serve(task(rounds))).metrics] == [*range(1, rounds + 1)]
    finish(disco_py.serve(task(rounds), tmp_path / "calm", port=0))
    for name in ("weights", "momentum"):
        assert (latest(tmp_path).arrays[name] == latest(tmp_path / "calm").arrays[name]).all()


def test_raising_the_rounds_continues_a_finished_run(serve):
    first = finish(serve())
    assert finish(serve()).metrics == first.metrics
    longer = finish(serve(tiny_task(rounds=4)))
    assert (longer.metrics[:2], len(longer.metrics)) == (first.metrics, 4)


@pytest.mark.parametrize(
    ("task", "seed", "cause"),
    [
        (tiny_task(min_participants=3), 0, "federation.min_participants was 2 and is now 3"),
        (tiny_task(rounds=1), 0, "it has finished 2 rounds"),
        (tiny_task(), 1, "the seed was 0"),
    ],
)
def test_a_changed_run_is_refused_and_overwrites_nothing(serve, tmp_path, task, seed, cause):
    finish(serve())
    before = contents(tmp_path)
    with pytest.raises(DiscoError, match=cause):
        serve(task, seed=seed)
    assert contents(tmp_path) == before


def test_a_second_server_on_the_folder_is_refused(serve, disco, task_file, tmp_path):
    server, task = serve(), task_file(tiny_task())
    before = contents(tmp_path)
    assert "in use by another" in disco("serve", task, "--out", tmp_path, ok=False).stderr
    assert contents(tmp_path) == before
    assert len(finish(server).metrics) == 2


def test_a_folder_of_the_users_own_is_left_alone(serve, tmp_path):
    (tmp_path / "tiny/model").mkdir(parents=True)
    with pytest.raises(DiscoError, match="not a run folder"):
        serve()
    assert [path.name for path in (tmp_path / "tiny").iterdir()] == ["model"]


@pytest.mark.parametrize("damage", [lambda b: b[:-1] + bytes([b[-1] ^ 1]), lambda b: b[:20]])
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_resumes(serve, tmp_path, damage):
    first = finish(serve())
    newest = tmp_path / "tiny/state/round-0000002.safetensors"
    newest.write_bytes(damage(newest.read_bytes()))
    before = contents(tmp_path)
    with pytest.raises(DiscoError, match=f"{newest.name} is damaged.*round-0000001"):
        serve()
    assert contents(tmp_path) == before
    newest.unlink()
    again = finish(serve())
    assert (again.metrics[0], len(again.metrics)) == (first.metrics[0], 2)


def test_a_checkpoint_from_a_later_release_is_not_called_damaged(serve, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(checkpoints, "FORMAT_VERSION", 2)
        finish(serve())
    with pytest.raises(DiscoError, match=r"Upgrade disco-py to read it\.$"):
        serve()


def test_metrics_drop_what_a_crash_left_even_after_the_file_was_deleted(serve, tmp_path):
    finish(serve())
    (tmp_path / "tiny/metrics.jsonl").unlink()
    finish(serve(tiny_task(rounds=3)))
    (line,) = lines(tmp_path)
    with (tmp_path / "tiny/metrics.jsonl").open("a") as file:
        file.write(json.dumps({**json.loads(line), "round": 4}) + '\n{"round": 5, "tr')
    assert [line.round for line in finish(serve(tiny_task(rounds=4))).metrics] == [3, 4]


@pytest.mark.parametrize(("updates", "what"), [("compact", "Round 3"), ("lossless", "An upload")])
def test_a_full_disk_gives_a_clear_error_and_keeps_the_last_round(
    serve, launch, task_file, tmp_path, updates, what
):
    finish(serve(tiny_task(updates=updates), layout=WIDE))
    task = tiny_task(updates=updates, rounds=3)
    server = launch("serve", task_file(task), "--out", tmp_path).says("Serving")
    psutil.Process(server.pid).rlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
    for _ in range(2):
        Client((tmp_path / "tiny/invite").read_text())
    assert server.ended() == 1
    assert f"error: tiny: {what} could not be saved" in server.text
    assert latest(tmp_path).round == 2
    assert len(finish(serve(task)).metrics) == 3


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_aggregator_cleanly_mid_run(serve, launch, task_file, tmp_path, stop):
    task = tiny_task(rounds=10**4)
    serve(task).close()
    server = launch("serve", task_file(task), "--out", tmp_path).says("Serving")
    clients = [Client((tmp_path / "tiny/invite").read_text()) for _ in range(2)]
    server.says("tokens/s").send_signal(stop)
    assert server.ended() == 130
    assert "warning" not in server.text
    assert all("No connection" in client.ended() for client in clients)
    reports = [message for message in clients[0].heard if isinstance(message, m.Report)]
    assert latest(tmp_path).round >= max(1, len(reports))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_aggregator_stopped_as_it_starts_leaves_no_worker(launch, task_file, tmp_path, stop):
    server = launch("serve", task_file(tiny_task()), "--out", tmp_path, "--port", 0)
    workers = eventually(psutil.Process(server.pid).children)
    server.send_signal(stop)
    server.ended()
    eventually(lambda: not any(map(is_running, workers)))
