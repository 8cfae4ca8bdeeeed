import numpy as np
import pytest
import torch

from disco_py.data import Batch
from disco_py.model.device import Hardware, choose_hardware
from disco_py.task.bpe import demo_documents


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def hardware(request):
    """The best device here, so that a machine with a GPU tests it."""
    return Hardware(choose_hardware().device, request.param)


@pytest.fixture
def exact():
    return choose_hardware(precision="float32")


@pytest.fixture
def random_batch():
    def make(rows, width, vocabulary, masked=0.3, seed=0):
        chance = np.random.default_rng(seed)
        ids = chance.integers(vocabulary, size=(rows, width))
        labels = np.where(chance.random(ids.shape) < masked, -100, ids)
        return Batch(
            input_ids=ids, labels=labels, position_ids=np.tile(np.arange(width), (rows, 1))
        )

    return make


@pytest.fixture(scope="session")
def prose(tmp_path_factory):
    path = tmp_path_factory.mktemp("prose") / "reference.txt"
    path.write_text("\n".join(demo_documents())[:60_000], encoding="utf-8")
    return path
