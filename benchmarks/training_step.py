"""Tokens/s and peak memory of a whole training step, beside stock Transformers loops.

    python benchmarks/training_step.py --data TEXT [--preset gpt-mini] [--no-bf16] [--compile]
    python benchmarks/training_step.py --data PAIRS.jsonl --pairs question answer

Each contender has a process of its own, and they take turns, so that noise falls on all alike.
The stock loop is GPT2LMHeadModel's own loss with fused AdamW, clipping and no dropout. With
--pairs it gets batches padded to their longest row, and only trained tokens count for either side.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

import psutil

# A CPU with neither AVX-512 nor bfloat16, as far as each of torch's three kernel libraries knows.
WITHOUT_BF16 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def contender(name, args):
    """Prepare, then time a few steps for each line that comes on standard input."""
    import itertools
    import resource

    import torch
    import torch._dynamo
    from transformers import GPT2Config, GPT2LMHeadModel

    import disco_py
    from disco_py.model.build import build_model
    from disco_py.model.device import choose_hardware
    from disco_py.training.trainer import Trainer

    overrides = {
        "model.preset": args.preset,
        "model.context_length": args.context,
        "tokenizer": args.tokenizer,
    }
    if args.pairs:
        overrides["data.columns"] = dict(zip(("input", "output"), args.pairs, strict=True))
        overrides["data.packing"] = name == "disco"
    task = disco_py.load_task("wikitext", overrides=overrides)
    tokenizer = disco_py.resolve_tokenizer(task.tokenizer)
    batches = disco_py.open_data(args.data, task.data, tokenizer, args.context).batches(
        args.batch, 0
    )
    next(batches)
    hardware = choose_hardware(args.device)
    imports = psutil.Process().memory_info().rss
    model = build_model(task.model, tokenizer)
    if name == "disco":
        trainer, numbers = Trainer(model, task, hardware), itertools.count()

        def step():
            return trainer.step(batches, next(numbers)).tokens
    else:
        config = GPT2Config(**model.module.config.to_dict() | {"use_cache": False})
        del model
        stock = GPT2LMHeadModel(config).to(hardware.device).train()
        forward = torch.compile(stock) if "compile" in name else stock
        optimizer = torch.optim.AdamW(stock.parameters(), 3e-3, fused=True)

        def step():
            batch = next(batches)
            ids, labels = (
                torch.tensor(a, device=hardware.device) for a in (batch.input_ids, batch.labels)
            )
            with torch.autocast(hardware.device.type, torch.bfloat16, "bf16" in name):
                loss = forward(ids, labels=labels).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
            return int((batch.labels[:, 1:] != -100).sum())

    step(), step()
    print(json.dumps(str(hardware)), flush=True)
    for _ in sys.stdin:
        tokens, started = 0, time.perf_counter()
        while time.perf_counter() - started < args.seconds:
            tokens += step()
        if hardware.device.type == "cuda":
            torch.cuda.synchronize()
        rate = tokens / (time.perf_counter() - started)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
        memory = (
            torch.cuda.max_memory_allocated() if hardware.device.type == "cuda" else peak - imports
        )
        print(json.dumps([rate, memory / 2**20]), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", nargs="+", required=True)
    parser.add_argument("--pairs", nargs=2, metavar=("INPUT", "OUTPUT"), help="their columns")
    parser.add_argument("--preset", default="gpt-nano")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--no-bf16", action="store_true", help="hold both sides to AVX2")
    parser.add_argument(
        "--compile", action="store_true", help="add torch.compile, which is slow to start"
    )
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="of each turn")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contender:
        return contender(args.contender, args)

    names = ["disco", "stock fp32", *(["stock bf16"] * (not args.no_bf16))]
    names += [f"{name} compile" for name in names[1:] if args.compile]
    environment = os.environ | (WITHOUT_BF16 if args.no_bf16 else {})
    processes, results = {}, {name: [] for name in names}
    for name in names:
        command = [sys.executable, *sys.argv, "--contender", name]
        processes[name] = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
        )
    hardware, *_ = [json.loads(process.stdout.readline()) for process in processes.values()]
    for _ in range(args.turns):
        for name, process in processes.items():
            print(file=process.stdin, flush=True)
            results[name].append(json.loads(process.stdout.readline()))
    print(f"{args.preset}, {args.batch} x {args.context}, disco on {hardware}")
    rates = {name: statistics.median(rate for rate, _ in turns) for name, turns in results.items()}
    for name, process in processes.items():
        process.communicate()
        ratio, memory = rates["disco"] / rates[name], results[name][-1][1]
        print(
            f"  {name:20}{rates[name]:10,.0f} tokens/s  disco is {ratio:4.1f}x  {memory:6,.0f} MiB"
        )


if __name__ == "__main__":
    main()
