"""Rounds with random updates and no training: their time, and the server's peak memory.

    python -m benchmarks.federation.empty --model 2.5M --participants 16 --rounds 12
    python -m benchmarks.federation.empty --model 82M --participants 2 --rounds 6

Each participant is a process. Two rounds are a warm-up, and the median of the rest counts.
Our aggregator checks every update and writes every checkpoint through to the disk; Flower's does
neither. `--model gpt2` is a real task of about the larger size, for our side only: its memory
includes the torch worker that describes the model at the start and exports it at the end.
"""

import argparse
import statistics
from itertools import pairwise

from .harness import FLOWERS, Federation, PeakMemory, show
from .synthetic import MODELS

SETTINGS = {
    "lossless": {"updates": "lossless", "secure_aggregation": False},
    "defaults": {"updates": "compact", "secure_aggregation": True},
}


def idle_task(rounds, minimum, updates, secure_aggregation):
    return {
        "id": "empty",
        "tokenizer": "builtin:demo",
        "model": {"preset": "gpt2"},
        "federation": {"rounds": rounds, "min_participants": minimum, "updates": updates},
        "privacy": {"secure_aggregation": secure_aggregation},
    }


def measure(name, model, participants, rounds):
    with Federation(name, participants) as federation:
        if name in FLOWERS:
            job = {"rounds": rounds}
        else:
            task = idle_task(rounds, participants, **SETTINGS[name])
            job = {"task": task, "folder": str(federation.folder)}
        synthetic = model if model in MODELS else None
        server = federation.start("server", participants=participants, model=synthetic, **job)
        memory, listening = PeakMemory(server), server.expect("listening")
        address = {key: listening[key] for key in listening.keys() & {"port", "invite"}}
        for index in range(participants):
            federation.start("idler", index=index, **address)
        ends = [server.expect("round")["time"] for _ in range(rounds)]
        server.expect("done")
        seconds = [round(later - earlier, 4) for earlier, later in pairwise(ends[1:])]
        return {"seconds": statistics.median(seconds), "each": seconds, "peak_mib": memory.read()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", choices=[*MODELS, "gpt2"], default="2.5M")
    parser.add_argument("--participants", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument(
        "--systems", nargs="+", choices=[*FLOWERS, *SETTINGS], default=["flower", *SETTINGS]
    )
    args = parser.parse_args()
    if args.rounds < 3 or (args.model not in MODELS and FLOWERS.keys() & args.systems):
        parser.error("it needs 3 rounds or more, and --model gpt2 needs --systems without flower")
    results = {
        name: measure(name, args.model, args.participants, args.rounds) for name in args.systems
    }
    if flower := results.get("flower"):
        for name in results.keys() & SETTINGS:
            results[name]["times_faster"] = round(flower["seconds"] / results[name]["seconds"], 2)
            results[name]["memory_share"] = round(results[name]["peak_mib"] / flower["peak_mib"], 3)
    show(results)


if __name__ == "__main__":
    main()
