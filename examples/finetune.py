"""Three sites fine-tune a pretrained model on their own questions and answers, with LoRA.

python examples/finetune.py --data a.csv b.csv c.csv --columns question answer
python examples/finetune.py --task chat --data chats.jsonl --ask "What is a fever?"
"""

import argparse
import logging

import disco_py as disco

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--task", default="instruct", help="instruct, chat, or a task's JSON file")
parser.add_argument(
    "--data", nargs="+", required=True, help="a file for each site, or one to split"
)
parser.add_argument("--columns", nargs=2, metavar=("INPUT", "OUTPUT"), help="if named otherwise")
parser.add_argument("--ask", default="Tom has 3 apples and buys 4 more. How many does he have?")
parser.add_argument("--out", default="runs")
parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE")
args = parser.parse_args()
logging.basicConfig(format="%(message)s")
logging.getLogger("disco_py").setLevel(logging.INFO)

try:
    task = disco.load_task(args.task, overrides=args.set)
    columns = dict(zip(("input", "output"), args.columns or (), strict=False))
    run = disco.simulate(task, args.data, args.out, options=disco.ReadOptions(columns=columns))
    model = disco.load_model(run.model)
    chat = bool(model.tokenizer.chat_template)
    print(args.ask, disco.generate(model, args.ask, chat=chat, temperature=0), sep="\n")
    print(f"To prompt it in a browser: disco preview {run.web}")
except disco.DiscoError as error:
    raise SystemExit(f"error: {error}") from None
