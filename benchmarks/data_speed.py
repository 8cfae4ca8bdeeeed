"""From a file to packed batches: disco-py beside `datasets.map` and a bare `encode_batch`.

    python benchmarks/data_speed.py --text wiki.txt --pairs gsm8k.jsonl --columns question answer

Every run starts with an empty cache, and the best of `--repeats` counts. The bare tokenizer is
given its strings ready in memory, and makes neither labels nor batches. Give real data:
repeating a small file would flatter every cache of words.
"""

import argparse
import json
import os
import random
import tempfile
import time
from itertools import chain
from pathlib import Path

import datasets
import numpy as np
from transformers import PreTrainedTokenizerFast

from disco_py.data import open_data
from disco_py.task.bpe import demo_documents
from disco_py.task.data import DataSpec
from disco_py.task.resolve import resolve_tokenizer

BATCH = 8


def ours(file, tokenizer, context, scratch):
    os.environ["DISCO_CACHE"] = scratch
    corpus = open_data(file, DataSpec(), tokenizer, context)
    return corpus.counts.tokens / sum(batch.input_ids.size for batch in corpus.once(BATCH))


def with_datasets(file, fast, context, scratch):
    """Transformers' own recipe: tokenize in a batched map, then concatenate and cut."""

    def text(rows):
        return {"input_ids": fast(rows["text"], return_attention_mask=False)["input_ids"]}

    def pairs(rows):
        joined = [f"{a} {b}" for a, b in zip(rows["input"], rows["output"], strict=True)]
        encoded = fast(joined, return_attention_mask=False)
        ids = [[*row, fast.eos_token_id] for row in encoded["input_ids"]]
        starts = [encoded.char_to_token(n, len(given) + 1) for n, given in enumerate(rows["input"])]
        labels = [[-100] * at + row[at:] for at, row in zip(starts, ids, strict=True)]
        return {"input_ids": ids, "labels": labels}

    def pack(rows):
        flat = {name: list(chain.from_iterable(column)) for name, column in rows.items()}
        cuts = range(0, len(flat["input_ids"]) - context + 1, context)
        return {name: [column[at : at + context] for at in cuts] for name, column in flat.items()}

    is_text = file.suffix == ".txt"
    load = datasets.Dataset.from_text if is_text else datasets.Dataset.from_json
    rows = load(str(file), cache_dir=scratch)
    rows = rows.map(text if is_text else pairs, batched=True, remove_columns=rows.column_names)
    for batch in rows.map(pack, batched=True).with_format("numpy").iter(BATCH):
        np.asarray(batch["input_ids"])


def bare(strings, tokenizer):
    for at in range(0, len(strings), 1000):
        tokenizer.backend.encode_batch(strings[at : at + 1000])


def timed(work, *args):
    started = time.perf_counter()
    result = work(*args)
    return time.perf_counter() - started, result


def compare(name, file, strings, tokenizer, args):
    fast = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend, eos_token=tokenizer.special_tokens["eos_token"]
    )
    runs = []
    for _ in range(args.repeats):
        with tempfile.TemporaryDirectory() as scratch:
            mine, fill = timed(ours, file, tokenizer, args.context, scratch)
            peer, _ = timed(with_datasets, file, fast, args.context, scratch)
            runs.append((mine, peer, timed(bare, strings, tokenizer)[0]))
    mine, peer, floor = np.min(runs, axis=0)
    print(
        f"{name}, {file.stat().st_size / 1e6:.1f} MB: disco-py {mine:.2f} s, batches {fill:.1%} "
        f"full; datasets {peer:.2f} s ({peer / mine:.2f}x as long); "
        f"bare encode_batch {floor:.2f} s (disco-py takes {mine / floor:.2f}x)"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a text file (default: Python's reference)")
    parser.add_argument("--pairs", type=Path, help="JSON Lines, measured beside very short pairs")
    parser.add_argument("--columns", nargs=2, default=["input", "output"])
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    datasets.disable_progress_bars()
    tokenizer = resolve_tokenizer(args.tokenizer)

    text = args.text.read_text("utf-8") if args.text else "\n".join(demo_documents())
    rng, words = random.Random(0), text.split()
    short = [(" ".join(rng.choices(words, k=6)), rng.choice(words)) for _ in range(50_000)]
    pair_sets = {"short pairs": short}
    if args.pairs:
        rows = map(json.loads, args.pairs.read_bytes().splitlines())
        pair_sets["pairs"] = [tuple(row[name] for name in args.columns) for row in rows]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "text.txt")
        file.write_text(text, "utf-8")
        compare("text", file, text.splitlines(keepends=True), tokenizer, args)
        for name, pairs in pair_sets.items():
            file = Path(folder, "pairs.jsonl")
            file.write_text("".join(json.dumps({"input": a, "output": b}) + "\n" for a, b in pairs))
            compare(name, file, [f"{a} {b}" for a, b in pairs], tokenizer, args)


if __name__ == "__main__":
    main()
