"""Peak memory at two sizes of input, and the time to the first batch from a warm cache.

    python benchmarks/data_scale.py --text wiki.txt --megabytes 50 500

Each figure comes from a new process, which opens the data, splits it and draws 1,000 batches.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

from disco_py.data import open_data
from disco_py.task.bpe import demo_documents
from disco_py.task.data import DataSpec
from disco_py.task.resolve import resolve_tokenizer

SHAPES = ("lines", "one-line", "pairs")


def measure(file, reference):
    tokenizer = resolve_tokenizer(reference)
    started = time.perf_counter()
    train, _ = open_data(file, DataSpec(), tokenizer, 128).split(seed=0)
    batches = train.batches(8, seed=0)
    next(batches)
    first = time.perf_counter()
    count = sum(1 for _ in islice(batches, 1000))
    each = (time.perf_counter() - first) / count
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return first - started, each, peak / 2 ** (20 if sys.platform == "darwin" else 10)


def in_new_process(*args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *args).result()


def write(folder, shape, text, megabytes):
    if shape == "one-line":
        text = text.replace("\n", " ")
    elif shape == "pairs":
        words = text.split()
        rows = (
            {"input": " ".join(words[at : at + 12]), "output": " ".join(words[at + 12 : at + 20])}
            for at in range(0, len(words) - 20, 20)
        )
        text = "".join(json.dumps(row) + "\n" for row in rows)
    path = Path(folder, "data.jsonl" if shape == "pairs" else "data.txt")
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            file.write(text.encode())
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="is repeated (default: Python's reference)")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[50, 500])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    args = parser.parse_args()
    text = args.text.read_text("utf-8") if args.text else "\n".join(demo_documents())
    for shape in args.shapes:
        peaks = []
        for megabytes in args.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["DISCO_CACHE"] = folder
                file = write(folder, shape, text, megabytes)
                cold, _, peak = in_new_process(file, args.tokenizer)
                warm, each, _ = in_new_process(file, args.tokenizer)
            peaks.append(peak)
            print(
                f"{shape}, {megabytes} MB: peak {peak:.0f} MiB ({peak / peaks[0]:.2f}x the first); "
                f"first batch in {cold:.1f} s cold and {warm:.3f} s warm; "
                f"then {each * 1e6:.0f} µs a batch",
                flush=True,
            )


if __name__ == "__main__":
    main()
