"""How well each thing that the aggregator sees reveals that *someone* used a rare token.

    python benchmarks/leakage.py --data TEXT

In one round of the reference job, 100 tokens that occur nowhere in the text are planted once each
at one of four sites. Each view scores every token, and is judged by how often a planted token
outscores an unused one (AUC: 0.5 is chance, 1 is certainty), and by how many unused tokens
score as high as the median planted one.
"""

import argparse
import dataclasses

import numpy as np
from rounds import federate, read

import disco_py
from disco_py.protocol import codec
from disco_py.protocol import messages as m
from disco_py.protocol.lanes import unpack

ROUND, PLANTED = 4, 100


def plant(batches, tokens):
    for some in np.array_split(tokens, 10):
        batch = next(batches)
        ids = batch.input_ids.copy()
        ids[np.arange(len(some)) % len(ids), 5 + 9 * np.arange(len(some))] = some
        yield dataclasses.replace(
            batch, input_ids=ids, labels=np.where(batch.labels < 0, -100, ids)
        )


def views(data, updates):
    # Masks change no sum, and without them the sums can be added up here.
    overrides = [f"federation.updates={updates}", "privacy.secure_aggregation=false"]
    task = disco_py.load_task("wikitext", overrides=["federation.rounds=12", *overrides])
    whole = read(task, data)
    federation, learners = federate(task, [whole.shard(n, 4) for n in range(4)])
    rows, width = federation.codec.layout.tensors[0].shape
    used = np.concatenate([batch.input_ids.ravel() for batch in whole.once(64)])
    unused = np.random.default_rng(0).permutation(np.setdiff1d(np.arange(rows), used))
    for _ in range(ROUND - 1):
        federation.round()
    learners[0].batches = plant(learners[0].batches, unused[:PLANTED])
    before = federation.weights
    federation.round()

    def standing_out(change):
        table = change[: rows * width].reshape(rows, width)
        return np.linalg.norm(table - np.median(table, axis=0), axis=1)

    def total(name, lanes):
        sent = [
            p
            for w in federation.wires
            for x, p in w.traffic
            if x == m.Summand(attempt=ROUND, sum=name)
        ]
        return [sum(values) for values in zip(*(unpack(lanes, p) for p in sent), strict=True)]

    scores = {f"{updates}: change of the model": standing_out(federation.weights - before)}
    if updates == "compact":
        plan = next(
            x.plan for x in federation.wires[0].asked if isinstance(x, m.Collect) and x.plan
        )
        summed = federation.codec.decode(plan, total("update", federation.codec.update_lanes(4)))
        scores |= {
            "compact: summed votes": -total("sketch", federation.codec.sketch_lanes(4))[1],
            "compact: plan": np.unpackbits(
                np.frombuffer(plan.rows[0], np.uint8), bitorder="little"
            ),
            "compact: summed update": standing_out(summed),
        }
    for name, score in scores.items():
        planted, others = score[unused[:PLANTED], None].astype(float), score[unused[PLANTED:]]
        auc = (planted > others).mean() + (planted == others).mean() / 2
        rivals = (others >= np.median(planted)).sum()
        print(f"  {name:32}AUC {auc:.2f}  {rivals:6,} of {len(others):,} unused score as high")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", nargs="+", required=True)
    data = parser.parse_args().data
    print("As shipped")
    views(data, "lossless")
    views(data, "compact")
    print("With no decoy votes")
    codec.DECOYS = 0
    views(data, "compact")
