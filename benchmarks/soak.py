"""Kill participants and the aggregator at random, and compare the result with a calm run's.

    python benchmarks/soak.py [--kills 50] [--data FILE...]

Real `disco serve` and `disco join` processes on loopback, with the default codec and masking.
It fails if a finished round is lost, or if the final loss is more than 3% from the calm run's.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import disco_py
from disco_py.task.bpe import demo_documents

AGGREGATOR_SHARE = 0.4  # of the kills
STALL_SECONDS = 300


class Federation:
    """Processes that are started again when they die, as a service manager would."""

    def __init__(self, folder: Path, parts: list[Path], rounds: int, steps: int) -> None:
        folder.mkdir()
        self.folder, self.run = folder, folder / "soak"
        task = {
            "id": "soak",
            "tokenizer": "builtin:demo",
            "model": {"preset": "gpt-nano", "context_length": 32},
            "training": {"steps_per_round": steps, "eval_batches": 1},
            "federation": {"rounds": rounds, "min_participants": max(2, len(parts) - 1)},
        }
        (folder / "task.json").write_text(json.dumps(task))
        self.commands = {"serve": ["serve", folder / "task.json", "--out", folder, "--port", "0"]}
        for part in parts:
            self.commands[part.stem] = ["join", self.run / "invite", "--data", part]
        self.processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str) -> None:
        with (self.folder / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                [sys.executable, "-m", "disco_py", *self.commands[name]],
                stdout=log,
                stderr=log,
                env={**os.environ, "DISCO_CACHE": str(self.folder / "cache")},
            )

    def kill(self, name: str) -> None:
        self.processes[name].kill()
        self.processes[name].wait()

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text()

    def announced(self) -> list[int]:
        """Every round that the aggregator has said is finished."""
        return [int(n) for n in re.findall(r"^soak +(\d+)/", self.log("serve"), re.MULTILINE)]

    def metrics(self) -> list[str]:
        return (self.run / "metrics.jsonl").read_text().splitlines()

    def wait(self, condition) -> None:
        deadline = time.monotonic() + STALL_SECONDS
        while not condition():
            for name, process in self.processes.items():
                if process.poll():
                    # The one fair way to fail: a participant that starts with no aggregator up.
                    if "No connection" not in self.log(name).splitlines()[-1]:
                        sys.exit(f"{name} failed:\n{self.log(name)[-2000:]}")
                    self.start(name)
            if time.monotonic() > deadline:
                sys.exit(f"The run has stalled:\n{self.log('serve')[-2000:]}")
            time.sleep(0.02)

    def finished(self) -> bool:
        joiners = [process for name, process in self.processes.items() if name != "serve"]
        return "Finished" in self.log("serve") and all(p.poll() == 0 for p in joiners)


def run(
    folder: Path, parts: list[Path], rounds: int, steps: int, kills: int, seed: int
) -> dict[str, object]:
    federation, chance = Federation(folder, parts, rounds, steps), random.Random(seed)
    began, kept = time.monotonic(), []
    servers = round(AGGREGATOR_SHARE * kills)
    victims = ["serve"] * servers + [chance.choice(parts).stem for _ in range(kills - servers)]
    chance.shuffle(victims)
    try:
        federation.start("serve")
        federation.wait((federation.run / "invite").exists)
        for part in parts:
            federation.start(part.stem)
        for number, victim in enumerate(victims):
            due = 1 + number * (rounds - 3) // kills
            federation.wait(lambda due=due: max(federation.announced(), default=0) >= due)
            time.sleep(chance.uniform(0, min(0.5, json.loads(federation.metrics()[0])["seconds"])))
            federation.kill(victim)
            finished = federation.announced()[-1]
            kept.append(federation.metrics()[:finished])
            federation.start(victim)
        for due in range(1, rounds):
            federation.wait(lambda due=due: len(federation.metrics()) >= due)
        federation.wait(federation.finished)
    finally:
        for name in federation.processes:
            federation.kill(name)
    final, announced = federation.metrics(), federation.announced()
    records = [json.loads(line) for line in final]
    whole = [record["round"] for record in records] == list(range(1, rounds + 1))
    return {
        "aggregator_kills": servers,
        "participant_kills": kills - servers,
        "rounds_intact": whole
        and announced == sorted(set(announced))
        and all(final[: len(lines)] == lines for lines in kept),
        "tracebacks": sum(federation.log(name).count("Traceback") for name in federation.commands),
        "updates": sum(record["participants"] for record in records),
        "seconds": round(time.monotonic() - began),
    }


def divide(documents: list[str], folder: Path, participants: int) -> list[Path]:
    """A file for each participant, and a last one to test on."""
    paths = [folder / f"part-{index}.jsonl" for index in range(participants + 1)]
    for index, path in enumerate(paths):
        rows = [json.dumps({"text": text}) for text in documents[index :: len(paths)]]
        path.write_text("\n".join(rows))
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", nargs="+", help="default: Python's language reference")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=110)
    # More steps would overfit the default text, and kills would then lower the loss.
    parser.add_argument("--steps", type=int, default=2, help="in a round")
    parser.add_argument("--participants", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    documents = list(disco_py.read_texts(args.data) if args.data else demo_documents())
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        *parts, test = divide(documents, Path(scratch), args.participants)
        for name, kills in (("stormy", args.kills), ("calm", 0)):
            results[name] = run(
                Path(scratch, name), parts, args.rounds, args.steps, kills, args.seed
            )
            results[name]["loss"] = disco_py.evaluate(Path(scratch, name), test).loss
            print(name, json.dumps(results[name]), flush=True)
    gap = results["stormy"]["loss"] / results["calm"]["loss"] - 1
    print(f"Loss after {args.kills} kills: {gap:+.2%} against the calm run.")
    sound = all(r["rounds_intact"] and not r["tracebacks"] for r in results.values())
    sys.exit(0 if sound and abs(gap) <= 0.03 else 1)


if __name__ == "__main__":
    main()
