import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import disco_py
from disco_py import DiscoError, Observer

TASK = {
    "id": "tiny",
    "tokenizer": "builtin:demo",
    "model": {"preset": "gpt-nano", "context_length": 32, "dropout": 0.1},
    "training": {"steps_per_round": 8},
    "federation": {"rounds": 4},
}


@pytest.fixture(scope="module")
def run(prose, tmp_path_factory):
    return disco_py.train(
        TASK, prose, tmp_path_factory.mktemp("runs"), eval_data=prose, device="cpu"
    )


def weights(run):
    return (run.model / "model.safetensors").read_bytes()


def test_a_run_writes_a_model_an_export_and_a_line_a_round(run):
    lines = [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()]
    assert [line["round"] for line in lines] == [1, 2, 3, 4]
    for name in ("train_loss", "held_out_loss", "eval_loss"):
        assert lines[-1][name] < lines[0][name] - 0.2
    assert (run.web / "model.json").exists()


def test_eval_gives_the_loss_that_stock_transformers_gives(run, disco, tmp_path):
    text = "A class definition defines a class object.\n"
    (tmp_path / "short.txt").write_text(text)
    result = json.loads(disco("eval", run.model, "--data", tmp_path / "short.txt", "--json").stdout)
    stock = AutoTokenizer.from_pretrained(run.model)
    ids = torch.tensor([[*stock(text).input_ids, stock.eos_token_id]])
    loss = AutoModelForCausalLM.from_pretrained(run.model)(ids, labels=ids).loss.item()
    expected = {"loss": loss, "perplexity": math.exp(loss), "tokens": ids.numel() - 1}
    assert result == pytest.approx(expected, rel=1e-4)


def test_a_run_that_was_cut_short_resumes_to_the_same_model(run, prose, tmp_path):
    class Interrupter(Observer):
        rounds = 0

        def round(self, task, metrics):
            self.rounds += 1

        def step(self, task, steps):
            if (self.rounds, steps) == (2, 3):
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        disco_py.train(TASK, prose, tmp_path, observer=Interrupter(), device="cpu")
    resumed = disco_py.train(TASK, prose, tmp_path, device="cpu")
    assert [line.round for line in resumed.metrics] == [1, 2, 3, 4]
    assert weights(resumed) == weights(run)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"task": TASK | {"training": {"steps_per_round": 9}}},
            "steps_per_round was 8 and is now 9",
        ),
        ({"seed": 1}, "seed"),
        ({"data": [{"text": "Some other text. " * 50}]}, "data"),
    ],
)
def test_another_run_never_overwrites_this_one(run, prose, change, words):
    before = weights(run)
    with pytest.raises(DiscoError, match=words):
        disco_py.train(**{"task": TASK, "data": prose, "out": run.folder.parent} | change)
    assert weights(run) == before


def test_a_tasks_chat_template_goes_with_its_model(tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]
    task = TASK | {"data": {"chat_template": template}, "federation": {"rounds": 1}}
    run = disco_py.train(task, [{"messages": turns}] * 20, tmp_path)
    for folder in (run.model, run.web):
        assert AutoTokenizer.from_pretrained(folder).chat_template == template


def test_a_task_too_large_for_the_machine_is_refused_before_it_is_built(prose, tmp_path):
    model = {"preset": "gpt2", "context_length": 8192}
    with pytest.raises(DiscoError, match="GiB of memory"):
        disco_py.train(TASK | {"model": model, "training": {"batch_size": 4096}}, prose, tmp_path)


def test_a_model_that_cannot_be_loaded_is_explained(run, prose, tmp_path):
    with pytest.raises(DiscoError, match=r"no config\.json"):
        disco_py.evaluate(tmp_path, prose)
    (tmp_path / "config.json").write_bytes((run.model / "config.json").read_bytes())
    (tmp_path / "pytorch_model.bin").write_bytes(b"a pickle is never opened")
    with pytest.raises(DiscoError, match="safetensors"):
        disco_py.evaluate(tmp_path, prose)
