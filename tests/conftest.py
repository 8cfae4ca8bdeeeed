import os
import subprocess
import sys

import pytest
from hypothesis import settings

from disco_py.processes import share_cores

share_cores()  # tests start processes that train beside this one
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["DISCO_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["DISCO_STATE"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def tokenizer():
    from disco_py.task.bpe import demo_tokenizer

    return demo_tokenizer()


@pytest.fixture(scope="session")
def disco():
    """Runs the real command in a process of its own, which must never print a traceback."""

    def run(*args, ok=True, **options):
        command = [sys.executable, "-m", "disco_py", *map(str, args)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
        assert "Traceback" not in result.stderr, result.stderr
        assert (result.returncode == 0) == ok, result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def pretrained(tokenizer, tmp_path_factory):
    """Folders of tiny models, by family, as Transformers saves them."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    def make(family, **settings):
        size = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
        size |= {"vocab_size": tokenizer.vocab_size, "max_position_embeddings": 64}
        if family != "gpt2":
            size |= {"intermediate_size": 64, "num_key_value_heads": 2}
        ids = {"bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2}
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, **size | ids | settings)
        folder = tmp_path_factory.mktemp(family)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        tokenizer.save(folder)
        return str(folder)

    return make
