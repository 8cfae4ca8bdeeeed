import numpy as np
import torch

from disco_py.protocol.recycling import RECYCLED_FROM, empty_vector


def test_a_vector_is_used_again_once_nothing_refers_to_it():
    first = empty_vector(RECYCLED_FROM + 1)
    first[:] = 7
    del first
    assert (empty_vector(RECYCLED_FROM + 1) == 7).all()


def test_no_kind_of_view_loses_its_memory_to_a_new_vector():
    views = [
        lambda vector: vector[5:].reshape(1, -1)[0],
        lambda vector: np.frombuffer(vector.data.cast("B")[:], "<f4"),
        lambda vector: torch.from_numpy(vector)[5:],
    ]
    for view in views:
        kept = view(empty_vector(RECYCLED_FROM))
        kept[:] = 1
        others = [empty_vector(RECYCLED_FROM) for _ in range(3)]
        for other in others:
            other[:] = 2
        assert (kept == 1).all()
