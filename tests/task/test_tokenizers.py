import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from disco_py import DiscoError, resolve_tokenizer


@given(st.text())
def test_a_trained_tokenizer_round_trips_any_text(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_saved_files_load_in_transformers_and_resolve_to_the_same_digests(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    stock, text = AutoTokenizer.from_pretrained(tmp_path), "A class , naïve 🙂 ."
    assert stock(text).input_ids == tokenizer.encode(text)
    assert stock.decode(tokenizer.encode(text)) == text
    assert stock.eos_token_id == tokenizer.eos_id
    assert resolve_tokenizer(str(tmp_path)).digests == tokenizer.digests


def test_a_hub_name_resolves_with_or_without_its_revision():
    gpt2 = resolve_tokenizer("openai-community/gpt2")
    assert (gpt2.vocab_size, gpt2.eos_id, gpt2.encode("The dog")) == (50257, 50256, [464, 3290])
    assert resolve_tokenizer("openai-community/gpt2@main").digests == gpt2.digests


def test_settings_that_name_code_are_not_passed_on(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    config = {"eos_token": {"content": "<|endoftext|>"}, "auto_map": {"AutoTokenizer": ["x.Y"]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert b"auto_map" not in resolve_tokenizer(str(tmp_path)).files["tokenizer_config.json"]


def test_an_unknown_tokenizer_names_the_field_and_the_nearest_name(disco, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for wrong, right in [
        ("openai-comunity/gpt2", "openai-community/gpt2"),
        ("builtin:dem", "builtin:demo"),
    ]:
        error = disco("tasks", "demo", "--set", f"tokenizer={wrong}", ok=False).stderr
        assert f'tokenizer "{wrong}"' in error and f'Did you mean "{right}"' in error


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tokenizer.json", "{}", "not a valid tokenizer"),
        ("tokenizer_config.json", "{}", "no end-of-text token"),
        ("tokenizer_config.json", "[", "cannot be read"),
    ],
)
def test_a_broken_tokenizer_folder_is_explained(tokenizer, tmp_path, name, content, words):
    tokenizer.save(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(DiscoError, match=words):
        resolve_tokenizer(str(tmp_path))
