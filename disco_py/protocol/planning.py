"""The aggregator's half of the codec: a plan from the summed sketches, and its own deltas."""

import numpy as np

from disco_py.protocol.codec import STATISTIC_STEP, Codec, Encoder, Plan
from disco_py.protocol.lanes import Integers
from disco_py.protocol.layout import Vector

# The largest code, in root mean squares. Rows of a table have the heavier tails.
DENSE_RANGE, ROW_RANGE = 3.0, 6.0
SMALLEST_STEP, LARGEST_STEP = 2.0**-40, 2.0**10


def make_plan(codec: Codec, total: list[Integers], parties: int, seed: int) -> Plan:
    """`total` is the sum of the sketches of `parties` participants. `seed` breaks ties."""
    tokens, _, *sizes = total[0].tolist()
    largest_code = 2 ** (codec.update_lanes(parties)[0].bits - 1) - 1
    steps = []
    for tensor, size in zip(codec.layout.tensors, sizes, strict=False):
        reach = (ROW_RANGE if tensor.table else DENSE_RANGE) * size * STATISTIC_STEP / tokens
        steps.append(min(LARGEST_STEP, max(SMALLEST_STEP, reach / largest_code)))
    rows, votes, chance = [], total[1], np.random.default_rng(seed)
    for table in codec.tables:
        ranks = chance.random(table.shape[0]) - votes[: table.shape[0]]
        chosen = np.zeros(len(ranks), bool)
        chosen[np.argpartition(ranks, -codec.row_count)[-codec.row_count :]] = True
        rows.append(np.packbits(chosen, bitorder="little").tobytes())
        votes = votes[len(ranks) :]
    return Plan(parties=parties, tokens=tokens, steps=steps, rows=rows)


def compress(codec: Codec, delta: Vector) -> tuple[Plan, list[Integers]]:
    """Encode `delta` as a sum of one party. What the codes leave out stays in `delta`."""
    # Any count of tokens gives a weight of 1; a large one keeps the sketch's sizes precise.
    encoder = Encoder(codec, delta, tokens=2**16, private=False)
    plan = make_plan(codec, encoder.sketch(loss=0.0, parties=1), parties=1, seed=0)
    return plan, encoder.encode(plan)
