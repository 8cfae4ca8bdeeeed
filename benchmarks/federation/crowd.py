"""Many connected participants on a tiny model, masked, with some dropping out of every round.

    python -m benchmarks.federation.crowd --participants 1000

One that drops closes its socket in place of one of a round's eight answers, chosen at random, and
then reconnects. It fails unless each round counts exactly those who sent an update, and these
include everyone who was asked to train and stayed.
"""

import argparse
import os
import resource

import psutil

from .empty import SETTINGS, idle_task
from .harness import Federation, PeakMemory, show


def measure(participants, rounds, drop):
    processes = min(participants, len(os.sched_getaffinity(0)))
    with Federation("disco", participants) as federation:
        server = federation.start(
            "server",
            task=idle_task(rounds, 3, **SETTINGS["defaults"]),
            folder=str(federation.folder),
            participants=participants,
            model="tiny",
        )
        memory, invite = PeakMemory(server), server.expect("listening")["invite"]
        crowds = [
            federation.start(
                "crowd", invite=invite, indices=[n, participants, processes], drop=drop
            )
            for n in range(processes)
        ]
        began = server.expect("full")["time"]
        for crowd in crowds:
            print(file=crowd.process.stdin, flush=True)
        ends = [server.expect("round") for _ in range(rounds)]
        histories = [entry for crowd in crowds for entry in crowd.expect("done")["histories"]]
        return {
            "seconds": round(ends[-1]["time"] - began, 2),
            "aggregator_cpu_seconds": round(sum(psutil.Process(server.process.pid).cpu_times()), 2),
            "aggregator_peak_mib": memory.read(),
            "attempts": len({attempt for attempt, _ in histories}),
            "rounds": [tally(end, histories) for end in ends],
        }


def tally(end, histories):
    fates = [set(fate) for attempt, fate in histories if attempt == end["attempt"]]
    counts = {name: sum(name in fate for fate in fates) for name in ("asked", "dropped", "sent")}
    if counts["sent"] != end["participants"] or {"asked"} in fates:
        raise SystemExit(f"A survivor was left out: {counts}, and {end['participants']} counted.")
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--participants", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--drop", type=float, default=0.1, help="each one's chance in each round")
    args = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    show(measure(args.participants, args.rounds, args.drop))


if __name__ == "__main__":
    main()
