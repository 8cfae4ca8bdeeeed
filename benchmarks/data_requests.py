"""Requests for 10,000 shuffled rows streamed from the tests' loopback stand-in for the Hub.

Every request counts: metadata, and both halves of each redirect.
"""

import argparse
import io
import json
import os
import runpy
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

HUB = Path(__file__).parents[1] / "tests" / "data" / "loopback_hub.py"


def files_of(ids, kind, group):
    if kind == "jsonl":
        return "".join(json.dumps({"input_ids": row}) + "\n" for row in ids.tolist()).encode()
    file = io.BytesIO()
    pq.write_table(pa.table({"input_ids": list(ids)}), file, row_group_size=group)
    return file.getvalue()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--files", type=int, default=8)
    args = parser.parse_args()
    hub = runpy.run_path(str(HUB))["Hub"]()
    home = tempfile.TemporaryDirectory()
    os.environ.update(HF_ENDPOINT=hub.url, HF_HOME=home.name, HF_HUB_DISABLE_IMPLICIT_TOKEN="1")

    # huggingface_hub reads the endpoint when it is imported.
    from disco_py.data import open_data
    from disco_py.task.bpe import demo_tokenizer
    from disco_py.task.data import DataSpec

    ids = np.random.default_rng(0).integers(2000, size=(args.rows, 128), dtype=np.int32)
    for kind, group in [("parquet", 100), ("parquet", 1000), ("parquet", 10**6), ("jsonl", None)]:
        parts = enumerate(np.array_split(ids, args.files))
        files = {f"train-{n}.{kind}": files_of(part, kind, group) for n, part in parts}
        hub.publish("bench/rows", files)
        hub.requests = hub.bytes_sent = 0
        corpus = open_data("hf://datasets/bench/rows", DataSpec(), demo_tokenizer(), 128)
        batches = islice(corpus.split(seed=0)[0].batches(8, seed=0), 1250)
        rows = {row.tobytes() for batch in batches for row in batch.input_ids}
        print(
            f"{kind}{f', row groups of up to {group:,}' if group else ''}: "
            f"{len(rows):,} distinct rows in {hub.requests} requests; "
            f"{hub.bytes_sent / 1e6:.0f} of {sum(map(len, files.values())) / 1e6:.0f} MB fetched"
        )


if __name__ == "__main__":
    main()
