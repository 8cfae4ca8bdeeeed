import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import disco_py
from disco_py import DiscoError
from disco_py.model.build import build_model, configure
from disco_py.participant.pretrained import fetch_base, folder
from disco_py.participant.remote import Remote
from disco_py.task.base import resolve_base

IDS = torch.arange(5, 25)[None]


def assert_stock_loss(each, reference):
    batch = next(each.batches)
    inputs = {name: torch.tensor(array) for name, array in vars(batch).items()}
    stock = AutoModelForCausalLM.from_pretrained(reference, dtype=torch.float32)
    with torch.no_grad():
        expected = stock(**inputs, use_cache=False).loss.item()
    each.model.set_weights(each.layout.start(0))
    assert each.trainer.accumulate([batch]).loss == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("lora", ["{}", "null"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}),
        ("llama", {"tie_word_embeddings": False, "rope_theta": 500.0, "vocab_size": 2100}),
    ],
)
def test_a_run_starts_at_the_loss_of_stock_transformers(
    pretrained, task_on, learner, pairs, family, settings, lora
):
    base = pretrained(family, **settings)
    assert_stock_loss(learner(task_on(base, f"model.lora={lora}"), pairs), base)


@pytest.mark.parametrize("name", ["instruct", "chat"])
def test_the_built_in_tasks_start_at_their_models_own_loss(learner, pairs, name):
    small = ["model.context_length=64", "training.batch_size=1", "training.precision=float32"]
    task = disco_py.load_task(name, overrides=small)
    turns = [
        {
            "messages": [
                {"role": "user", "content": p["input"]},
                {"role": "assistant", "content": p["output"]},
            ]
        }
        for p in pairs
    ]
    assert_stock_loss(learner(task, turns if name == "chat" else pairs), task.model.pretrained)


def test_the_mean_of_adapters_is_the_mean_of_the_models_they_make(
    pretrained, task_on, learner, pairs
):
    task = task_on(pretrained("llama"))
    sites = [learner(task, pairs[seed::2], seed) for seed in (0, 1)]
    assert all(".lora_B." in tensor.name for tensor in sites[0].layout.tensors)
    updates = [site.train(site.layout.start(0), 1, lambda _: True)[0] for site in sites]
    first, second = (merged(site.model) for site in sites)
    mean = merged(sites[0].with_weights(np.mean(updates, axis=0)))
    assert (first - second).abs().max() > 1e-3
    torch.testing.assert_close(mean, (first + second) / 2, atol=1e-6, rtol=0)


def merged(model):
    return torch.cat([p.detach().flatten() for p in model.merged().module.parameters()])


@pytest.fixture(scope="module")
def served(pretrained, task_on, pairs, tmp_path_factory):
    """A finished LoRA federation of three, whose aggregator is still up."""
    base, out = pretrained("gpt2"), tmp_path_factory.mktemp("served")
    source = shutil.copytree(base, out / "source")
    with disco_py.serve(task_on(str(source)), out, port=0) as server, ThreadPoolExecutor(3) as pool:
        shutil.rmtree(source)  # the run has its own copy
        sites = [
            pool.submit(disco_py.join, server.invite(), pairs[n::3], out=out / str(n), retry_for=0)
            for n in range(3)
        ]
        yield base, server, [site.result() for site in sites], server.wait()


def test_only_adapters_travel_and_the_loss_falls(served):
    base, _, _, run = served
    size = (Path(base) / "model.safetensors").stat().st_size
    assert run.metrics[-1].bytes_up / 3 < size / 30
    assert run.metrics[-1].train_loss < run.metrics[0].train_loss - 0.1


@torch.no_grad()
def test_the_adapter_and_the_merged_model_load_with_stock_libraries(served):
    base, _, sites, run = served
    expected = sites[0].model.module.cpu().eval()(IDS).logits
    untuned = AutoModelForCausalLM.from_pretrained(base)(IDS).logits
    assert (expected - untuned).abs().max() > 0.1
    for where in (run.folder, sites[0].saved.parent):
        adapted = PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(base), where / "adapter"
        )
        for model in (adapted.cpu(), AutoModelForCausalLM.from_pretrained(where / "model")):
            torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=0)
    assert (run.web / "model.json").exists()


def test_base_weights_are_fetched_once_resumably_and_checked(served, tmp_path, monkeypatch, disco):
    _, server, _, _ = served
    monkeypatch.setenv("DISCO_CACHE", str(tmp_path))
    remote, pins, ranges = Remote(server.invite()), server.hosts["tuned"].welcome.base, []
    opener = remote.open
    remote.open = lambda path, headers: ranges.append(headers["Range"]) or opener(path, headers)

    def fetch():
        ranges.clear()
        return fetch_base(remote, pins, lambda doing: None)["model.safetensors"]

    path = fetch()
    whole = path.read_bytes()
    assert fetch().parent == folder() and not ranges
    path.unlink(), path.with_suffix(".part").write_bytes(whole[:1000])
    assert fetch().read_bytes() == whole and ranges == ["bytes=1000-"]
    path.write_bytes(b"damaged")
    assert fetch().read_bytes() == whole
    path.unlink(), path.with_suffix(".part").write_bytes(bytes(1000))
    with pytest.raises(DiscoError, match="digest"):
        fetch()
    assert fetch().read_bytes() == whole
    assert path.name in disco("cache").stdout
    disco("cache", "clear")
    assert not path.exists()


@pytest.mark.parametrize("override", ["model.lora=null", 'model={"preset": "llama-nano"}'])
def test_llama_trains_whole_and_exports(pretrained, task_on, pairs, tmp_path, override):
    run = disco_py.train(task_on(pretrained("llama"), override), pairs, tmp_path)
    assert disco_py.evaluate(run.model, pairs).loss < run.metrics[0].train_loss - 0.2
    assert (run.web / "model.json").exists() and not (run.folder / "adapter").exists()


def test_what_cannot_be_trained_or_exported_is_refused_before_training(
    pretrained, task_on, pairs, tmp_path
):
    pickled = Path(pretrained("gpt2"))
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    other = Path(pretrained("gpt2"))
    disco_py.train_bpe(["other words"] * 2, 300).save(other)
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    for base, words in [
        (pretrained("granite", logits_scaling=8.0), '"granite" are not supported'),
        (pretrained("gpt2", max_position_embeddings=16), "fewer than model.context_length"),
        (pretrained("gpt2", vocab_size=100), "it has 100 tokens"),
        (pretrained("llama", rope_parameters=dynamic), "cannot be exported"),
        (str(pickled), "no model.safetensors"),
        (str(other), "other tokens"),
    ]:
        with pytest.raises(DiscoError, match=words):
            disco_py.train(task_on(base), pairs, tmp_path)
        assert not list(tmp_path.glob("*/metrics.jsonl"))


def test_a_config_cannot_name_code_to_fetch(pretrained, task_on, tokenizer):
    task = task_on(pretrained("llama"))
    base = resolve_base(task, tokenizer)
    stored = json.loads(base["config.json"].read_text())
    extra = {"attn_implementation": "someone/kernel", "auto_map": {"AutoModel": "someone--x.Y"}}
    base["config.json"].write_text(json.dumps(stored | extra))
    assert "someone" not in repr(vars(configure(task.model, tokenizer, base)))


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("field", ["attn_implementation", "_attn_implementation"])
def test_nor_can_that_of_a_model_which_is_only_loaded(pretrained, field):
    edit_config(base := pretrained("llama"), **{field: "someone/kernel"})
    assert disco_py.load_model(base).module.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"n_head": 0}),
        ("gpt2", {"n_embd": "wide"}),
        ("gpt2", {"n_embd": 64}),
        ("gpt2", {"activation_function": "none"}),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": "far"}}),
    ],
)
def test_a_bad_config_is_named(pretrained, task_on, learner, pairs, family, changes):
    edit_config(base := pretrained(family), **changes)
    with pytest.raises(DiscoError, match=r"config\.json"):
        learner(task_on(base), pairs)
    with pytest.raises(DiscoError, match=r"config\.json"):
        disco_py.load_model(base)


def test_shards_of_an_earlier_save_are_left_out(pretrained, task_on, learner, pairs, tokenizer):
    base, whole = Path(pretrained("gpt2")), Path(pretrained("gpt2"), "model.safetensors")
    AutoModelForCausalLM.from_pretrained(base).save_pretrained(base, max_shard_size="200KB")
    (base / "model.safetensors").unlink(missing_ok=True)
    stale = Path(pretrained("gpt2", initializer_range=0.5), "model.safetensors")
    shutil.copy(stale, base / "model-00009-of-00009.safetensors")
    task = task_on(str(base))
    assert_stock_loss(learner(task, pairs), base)
    (base / "model.safetensors").write_bytes(whole.read_bytes()[:-9])
    assert set(resolve_base(task, tokenizer)) == {"config.json", "model.safetensors"}
    with pytest.raises(DiscoError, match=r"model\.safetensors is damaged"):
        learner(task, pairs)


def test_an_adapter_names_its_base_and_revision_as_peft_reads_them(
    pretrained, task_on, tokenizer, tmp_path
):
    base = resolve_base(task_on(pretrained("gpt2")), tokenizer)
    build_model(task_on("owner/name@v2").model, tokenizer, base=base).save_adapter(tmp_path)
    saved = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (saved["base_model_name_or_path"], saved["revision"]) == ("owner/name", "v2")
