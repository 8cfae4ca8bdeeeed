"""The reference job on both systems: loss against bytes on the socket, and against time.

    python -m benchmarks.federation.reference --train valid.txt --test test.txt --out results.json
    python -m benchmarks.federation.reference --train valid.txt --test test.txt --rounds 2 --slow

Four processes train gpt-nano on contiguous quarters of `--train`, through one counting proxy.
Each round's weights are scored afterwards, in float32, on one fixed sample of `--test`. Flower is
handed its batches ready tokenized, holds none out, and neither scores nor saves while it is timed.
"""

import argparse
import subprocess
import tempfile
import time
from itertools import islice
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from disco_py.data import open_data
from disco_py.model.build import build_model
from disco_py.model.device import choose_hardware
from disco_py.runs.checkpoints import read_checkpoint
from disco_py.task.registry import load_task
from disco_py.task.resolve import resolve_tokenizer
from disco_py.training.objective import Objective

from .harness import ROOT, Federation, peer_python, show
from .proxy import Proxy

PARTICIPANTS = 4
SLOW_LINK = {"rate": 10e6 / 8, "delay": 0.025}


class Job:
    def __init__(self, args, folder):
        self.args, self.folder = args, folder
        overrides = {
            "federation.rounds": args.rounds,
            "federation.min_participants": PARTICIPANTS,  # or round 1 could start without one
            "training.steps_per_round": args.steps,
        }
        self.task = load_task("wikitext", overrides=overrides)
        self.tokenizer = resolve_tokenizer(self.task.tokenizer)
        self.model = build_model(self.task.model, self.tokenizer)
        self.module = self.model.module
        self.module.config.save_pretrained(folder)
        np.savez(folder / "start.npz", *(p.detach().numpy() for p in self.module.parameters()))
        self.quarters = [folder / f"quarter-{index}.txt" for index in range(PARTICIPANTS)]
        lines, size = args.train.read_bytes().splitlines(True), self.task.training.batch_size
        for index, part in enumerate(np.array_split(np.array(lines, object), PARTICIPANTS)):
            self.quarters[index].write_bytes(b"".join(part))
            batches = self.read(self.quarters[index]).batches(size, index)
            taken = [vars(batch) for batch in islice(batches, self.task.total_steps)]
            arrays = {name: np.stack([batch[name] for batch in taken]) for name in taken[0]}
            np.savez(folder / f"batches-{index}.npz", **arrays)
        self.test = self.read(args.test)
        self.sample = self.test.sample(size, args.test_batches)

    def read(self, path):
        return open_data(path, self.task.data, self.tokenizer, self.task.model.context_length)

    def loss(self, weights, batches):
        self.model.set_weights(weights)
        return Objective(self.module, choose_hardware("cpu", "float32")).score(batches).loss

    def run(self, system):
        """Start the server, then its participants, as people would."""
        args, ours = self.args, system == "disco"
        with Federation(system, PARTICIPANTS) as federation:
            folder, launched = federation.folder if ours else self.folder, time.monotonic()
            job = (
                {"task": self.task.model_dump(), "keep": True} if ours else {"rounds": args.rounds}
            )
            server = federation.start(
                "server", participants=PARTICIPANTS, folder=str(folder), **job
            )
            address = server.expect("listening")
            port = urlsplit(address["invite"]).port if ours else address["port"]
            proxy = federation.enter_context(Proxy(port, **(SLOW_LINK if args.slow else {})))
            for index, quarter in enumerate(self.quarters):
                if ours:
                    job = {"invite": address["invite"], "data": str(quarter)}
                else:
                    job = {"folder": str(folder), "steps": args.steps, "learning_rate": args.rate}
                federation.start("trainer", port=proxy.port, index=index, **job)
            began = server.expect("began")["time"]
            ends = [server.expect("round")["time"] for _ in range(args.rounds)]
            done = [node.expect("done") for node in federation.nodes[: None if ours else 1]]
            result = {
                "start_seconds": began - launched,
                "start_bytes": proxy.bytes_until(began),
                "rounds": [],
            }
            for number, end in enumerate(ends, 1):
                if ours:
                    weights = read_checkpoint(folder / f"{number}.safetensors").weights
                else:
                    weights = np.load(folder / f"{number}.npy")
                sent = proxy.bytes_until(end) - result["start_bytes"]
                loss = self.loss(weights, self.sample)
                result["rounds"].append({"seconds": end - began, "bytes": sent, "loss": loss})
        if ours:
            result["protocol_cpu_seconds"] = sum(event["protocol"] for event in done)
        if ours and args.whole_test:
            result["whole_test_loss"] = self.loss(weights, self.test.once(16))
        return result


def compare(ours, flower):
    rounds, last, goal = len(ours["rounds"]), ours["rounds"][-1], flower["rounds"][-1]
    summary = {
        "final_loss": {"disco": last["loss"], "flower": goal["loss"]},
        "seconds_a_round": {"disco": last["seconds"] / rounds, "flower": goal["seconds"] / rounds},
        "bytes_a_round": {"disco": last["bytes"] / rounds, "flower": goal["bytes"] / rounds},
        "times_fewer_bytes_a_round": goal["bytes"] / last["bytes"],
        # All five parties' processor time, as if none of them ever worked at the same moment.
        "codec_and_masking_share": ours["protocol_cpu_seconds"] / last["seconds"],
    }
    for number, there in enumerate(ours["rounds"], 1):
        if there["loss"] <= goal["loss"]:
            summary["reaches_flowers_loss_in_round"] = number
            for cost in ("bytes", "seconds"):
                theirs, own = flower[f"start_{cost}"], ours[f"start_{cost}"]
                summary[f"times_fewer_{cost}_to_reach_it"] = {
                    "training": goal[cost] / there[cost],
                    "from_process_start": (theirs + goal[cost]) / (own + there[cost]),
                }
            break
    return summary


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--out", type=Path, help="write the results here too, as JSON")
    parser.add_argument("--chart", type=Path, help="draw the results of --out, as SVG or PNG")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--steps", type=int, default=10, help="in a round")
    parser.add_argument("--rate", type=float, default=3e-3, help="of Flower's AdamW")
    parser.add_argument("--test-batches", type=int, default=16, help="in the sample")
    parser.add_argument("--whole-test", action="store_true", help="score our final model on it all")
    parser.add_argument("--slow", action="store_true", help="10 Mbit/s and a 50 ms round trip each")
    systems = ["disco", "flower"]
    parser.add_argument("--systems", nargs="+", choices=systems, default=systems)
    args = parser.parse_args()
    if args.chart and not (args.out and set(args.systems) == set(systems)):
        parser.error("--chart needs --out and both systems")
    with tempfile.TemporaryDirectory() as folder:
        job = Job(args, Path(folder))
        results = {system: job.run(system) for system in args.systems}
    if len(results) == len(systems):
        results["summary"] = compare(results["disco"], results["flower"])
    show(results, args.out)
    if args.chart:
        command = ["-m", f"{__package__}.chart", args.out.absolute(), args.chart.absolute()]
        subprocess.run([peer_python(), *command], cwd=ROOT, check=True)


if __name__ == "__main__":
    main()
