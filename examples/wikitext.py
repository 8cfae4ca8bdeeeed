"""Several participants train a GPT on WikiText, and the result continues a prompt.

python examples/wikitext.py                    # streams Salesforce/wikitext from the Hub
python examples/wikitext.py --data train.txt --eval-data test.txt
"""

import argparse
import logging
from concurrent.futures import ThreadPoolExecutor, as_completed

import disco_py as disco

HUB = "hf://datasets/Salesforce/wikitext/wikitext-2-raw-v1"

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--data", nargs="+", help="default: WikiText-2's training split")
parser.add_argument("--eval-data", nargs="+", help="default: its test split, or none with --data")
parser.add_argument("--participants", type=int, default=3)
parser.add_argument("--rounds", type=int, default=20)
parser.add_argument("--out", default="runs")
parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE")
args = parser.parse_args()
data = args.data or f"{HUB}/train-*.parquet"
test = args.eval_data or (None if args.data else f"{HUB}/test-*.parquet")
logging.basicConfig(format="%(message)s")
logging.getLogger("disco_py").setLevel(logging.INFO)


class Quiet(disco.Observer):
    def round(self, task, metrics):
        """The aggregator reports each round, so the participants need not."""


def participant(invite: str, index: int) -> disco.Participation:
    """What one site would run on its own machine, with its own files."""
    share = disco.ReadOptions(shard=(index, args.participants))
    alone = args.participants == 1  # with no others, masks have nothing to hide it among
    return disco.join(
        invite, data, options=share, allow_unmasked=alone, retry_for=0, observer=Quiet()
    )


def main() -> None:
    size = [f"federation.rounds={args.rounds}", f"federation.min_participants={args.participants}"]
    task = disco.load_task("wikitext", overrides=size + args.set)
    with (
        ThreadPoolExecutor(args.participants) as sites,
        disco.serve(task, args.out, port=0) as server,
    ):
        invite = server.invite()
        fetched = disco.fetch_task(invite)
        print(f"Task: {fetched.title}, {fetched.model.preset} with {fetched.tokenizer}")
        for site in as_completed(
            sites.submit(participant, invite, i) for i in range(args.participants)
        ):
            if (result := site.result()).after:
                before, after = result.before.perplexity, result.after.perplexity
                print(f"A participant's held-out perplexity: {before:,.0f} -> {after:,.0f}")
        run = server.wait()  # the aggregator has saved the model

    model = disco.load_model(run.model)
    if test:
        print(f"Test perplexity: {disco.evaluate(model, test).perplexity:.1f}")
    site = disco.export_model(model, run.folder / "web-float32", dtype="float32", title=task.title)
    prompt = " The game was released in"
    print(prompt + disco.generate(model, prompt, max_new_tokens=40, seed=0))
    print(f"To prompt it in a browser: disco preview {site}")


try:
    main()
except disco.DiscoError as error:
    raise SystemExit(f"error: {error}") from None
