import os
import subprocess
import sys

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["DISCO_CACHE"] = str(tmp_path_factory.mktemp("cache"))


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
