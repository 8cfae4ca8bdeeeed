"""Real models, from the command to the saved folder."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import disco_py
from disco_py.data import open_data
from disco_py.errors import DiscoError
from disco_py.progress import describe_status
from disco_py.protocol.messages import Status
from disco_py.runs.checkpoints import Checkpoints
from disco_py.runs.folder import read_record

from .sockets import eventually, is_running
from .world import STEPS, tiny_task


def weights(folder):
    return (folder / "tiny/model/model.safetensors").read_bytes()


def metrics(folder):
    return [json.loads(line) for line in (folder / "tiny/metrics.jsonl").read_text().splitlines()]


def test_serve_and_two_joins_end_with_one_model(launch, task_file, texts, tmp_path):
    out, options = tmp_path / "server", ["--port", 0, "--exit-when-done", "--eval-data", texts[2]]
    server = launch("serve", task_file(tiny_task(rounds=3)), "--out", out, *options)
    server.says("waiting for participants: 0 of 2")
    invite = out / "tiny/invite"
    joins = [
        launch("join", given, "--data", text, "--out", tmp_path / text.stem)
        for given, text in zip([invite, invite.read_text()], texts, strict=False)
    ]
    assert [command.ended() for command in (*joins, server)] == [0, 0, 0]
    for join, text in zip(joins, texts, strict=False):
        before, after = re.search(r"([\d.]+) before, ([\d.]+) after", join.text).groups()
        assert float(after) < float(before)
        assert weights(tmp_path / text.stem) == weights(out)
    first, _, last = metrics(out)
    assert all(last[name] < first[name] for name in ("train_loss", "held_out_loss", "eval_loss"))
    assert (last["participants"], min(last["bytes_up"], last["bytes_down"]) > 0) == (2, True)
    assert re.search(r"tiny 3/3  loss .* 2 participants .* tokens/s .* MB up", server.text)
    assert (out / "tiny/web/model.json").exists()


def test_one_lossless_participant_gets_the_model_of_train(texts, tmp_path):
    task = tiny_task(updates="lossless", min_participants=1)
    with disco_py.serve(task, tmp_path / "server", port=0, seed=5) as server:
        disco_py.join(server.invite(), texts[0], out=tmp_path / "joined", allow_unmasked=True)
    disco_py.train(task, texts[0], tmp_path / "alone", seed=5)
    assert weights(tmp_path / "joined") == weights(tmp_path / "alone")


def test_simulate_repeats_by_seed_resumes_and_leaves_no_process(launch, task_file, texts, tmp_path):
    def start(name, rounds):
        arguments = ["--data", texts[0], "--clients", 3, "--seed", 1, "--out", tmp_path / name]
        return launch("simulate", task_file(tiny_task(rounds=rounds)), *arguments)

    def losses(name):
        return [(line["train_loss"], line["held_out_loss"]) for line in metrics(tmp_path / name)]

    for name, stop in (("a", signal.SIGINT), ("b", signal.SIGKILL)):
        command = start(name, 500).says("  3/500")
        children = psutil.Process(command.pid).children(recursive=True)
        command.send_signal(stop)
        assert command.ended() == (130 if stop == signal.SIGINT else -stop)
        eventually(lambda children=children: not any(map(is_running, children)))
    assert losses("a")[:3] == losses("b")[:3]
    assert len(set(read_record(tmp_path / "b/tiny").data)) == 3

    done = Checkpoints(tmp_path / "b/tiny/state").latest().round
    kept = metrics(tmp_path / "b")[:done]
    assert start("b", done + 2).ended() == 0
    *earlier, _, last = metrics(tmp_path / "b")
    assert (earlier, last["participants"]) == (kept, 3)
    assert 0 < last["tokens"] <= 3 * STEPS * 8 * 32
    with pytest.raises(DiscoError, match="the way it is divided"):
        disco_py.simulate(tiny_task(rounds=done + 2), texts[0], tmp_path / "b", clients=2, seed=1)


def test_simulate_gives_each_client_one_source_and_lowers_the_minimum(texts, tmp_path, tokenizer):
    task = tiny_task(rounds=1, min_participants=3)
    run = disco_py.simulate(task, texts[:2], tmp_path)
    corpora = [open_data(text, task.data, tokenizer, 32) for text in texts[:2]]
    assert read_record(run.folder).data == [corpus.identity for corpus in corpora]
    assert run.metrics[0].participants == 2


def test_missing_data_is_reported_before_anything_is_started(texts, tmp_path):
    task, absent = tiny_task(), tmp_path / "absent.txt"
    for start in (
        lambda: disco_py.simulate(task, absent, tmp_path),
        lambda: disco_py.simulate(task, texts, tmp_path, eval_data=absent),
        lambda: disco_py.serve(task, tmp_path, eval_data=absent),
    ):
        with pytest.raises(DiscoError, match=r"absent\.txt: there is no such file"):
            start()
    assert not any(tmp_path.iterdir())


def test_a_short_soak_loses_no_round():
    script = Path(__file__).parents[2] / "benchmarks/soak.py"
    options = ["--kills", "3", "--rounds", "30", "--steps", "4", "--participants", "2"]
    result = subprocess.run([sys.executable, script, *options], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("phase", "present", "awaited", "words"),
    [
        ("waiting", 1, [], "waiting for participants: 1 of 2 have joined"),
        ("waiting", 2, [], "waiting for more participants than the 2 that have joined"),
        ("training", 9, ["a", "b"], "training: waiting for a, b"),
        ("scoring", 9, list("abcd"), "scoring: waiting for 4 participants"),
    ],
)
def test_the_status_says_who_is_awaited(phase, present, awaited, words):
    status = Status(phase=phase, round=0, present=present, awaited=len(awaited))
    assert describe_status(tiny_task(), status, awaited) == words
