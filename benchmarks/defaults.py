"""The codec and the outer optimizers beside their alternatives, on jobs that strain them.

    python benchmarks/defaults.py --data TRAIN --eval-data TEST --mixed A B C D [--processes N]

Each figure is the final loss on 24 batches of the test text; for --mixed, where each file is one
participant's, on their held-out parts. All of it is 80,000 steps, so a GPU helps.
"""

import argparse
import multiprocessing

import disco_py

JOBS = {
    "reference": [],
    "five times longer": ["federation.rounds=60"],
    "gpt-micro": ["model.preset=gpt-micro"],
    "llama-micro": ["model.preset=llama-micro"],
    "16 participants": [],
    "very different text": ["federation.rounds=24"],
}
VARIANTS = {
    "default": [],
    "lossless": ["federation.updates=lossless"],
    "nesterov": ["federation.outer_optimizer=nesterov"],
    "adam": ["federation.outer_optimizer=adam"],
}
PLAIN = ["privacy.secure_aggregation=false", "federation.updates=lossless"]
RULES = {
    rule: [*PLAIN, f"federation.aggregation={rule}"] for rule in ("mean", "clipped", "trimmed")
}


def add_noise(learner):
    import numpy as np

    train, chance = learner.train, np.random.default_rng(0)

    def noisy(weights, round, go_on):
        _, score = train(weights, round, go_on)
        return weights + chance.normal(0, 0.3, len(weights)).astype(np.float32), score

    learner.train = noisy


def measure(case):
    from rounds import federate, loss_on, read

    from disco_py.aggregator.members import BadSumError

    job, variant, overrides, args = case
    task = disco_py.load_task(
        "wikitext",
        overrides=["federation.rounds=12", "training.eval_batches=4", *overrides, *args.set],
    )
    sites = {"16 participants": 16, "one in five sends noise": 5}.get(job, 4)
    if job == "very different text":
        federation, learners = federate(task, [read(task, path) for path in args.mixed])
        test = [batch for learner in learners for batch in learner.held_out]
    else:
        whole = read(task, args.data)
        federation, learners = federate(task, [whole.shard(n, sites) for n in range(sites)])
        test = read(task, args.eval_data).sample(8, 24)
    if sites == 5:
        add_noise(learners[-1])
    refused = 0
    for _ in range(task.federation.rounds):
        try:
            federation.round()
        except BadSumError:
            refused += 1
    note = f" ({refused} rounds refused)" if refused else ""
    return f"{job:26}{variant:10}{loss_on(test, federation, learners[0]):.2f}{note}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for flag in ("--data", "--eval-data", "--mixed"):
        parser.add_argument(flag, nargs="+", required=True)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--processes", type=int, default=1)
    args = parser.parse_args()
    cases = [(j, v, a + b, args) for j, a in JOBS.items() for v, b in VARIANTS.items()]
    cases += [("one in five sends noise", rule, given, args) for rule, given in RULES.items()]
    with multiprocessing.get_context("spawn").Pool(args.processes, maxtasksperchild=1) as pool:
        for line in pool.imap(measure, cases):
            print(line, flush=True)


if __name__ == "__main__":
    main()
