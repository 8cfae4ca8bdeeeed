"""`disco data`, `disco cache` and `disco tokenizer`, and the options for reading data."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from disco_py.cli.options import Commands, add_command, add_sources, add_task, task_from
from disco_py.errors import printable

if TYPE_CHECKING:
    from disco_py.data import ReadOptions

SHOWN = 5


def register(commands: Commands) -> None:
    parser = add_command(commands, "data", _data, "show exactly what would be trained on")
    add_task(parser)
    add_data_options(parser)
    parser.add_argument("--json", action="store_true", help="print ids and labels, a line a row")
    parser.add_argument(
        "--limit",
        metavar="N",
        type=_count,
        help=f"rows to show (default: {SHOWN}, or all with --json)",
    )

    parser = add_command(commands, "cache", _cache, "list or clear cached tokens and models")
    parser.add_argument("action", nargs="?", choices=["list", "clear"], default="list")

    group = commands.add_parser("tokenizer", help="train a tokenizer on public text")
    parser = add_command(
        group.add_subparsers(metavar="COMMAND", required=True),
        "train",
        _train_tokenizer,
        "train a byte-level BPE tokenizer; its vocabulary reveals words, so use public text",
    )
    add_data_options(parser)
    parser.add_argument("--out", metavar="DIR", required=True, help="a new or empty folder")
    parser.add_argument(
        "--vocab-size", metavar="N", type=int, default=4096, help="most tokens (default: 4096)"
    )


def add_data_options(parser: argparse.ArgumentParser) -> None:
    add_sources(parser, "--data", "files, folders, globs or hf://datasets/OWNER/NAME", True)
    group = parser.add_argument_group("reading the data")
    group.add_argument(
        "--column",
        metavar="ROLE=COLUMN",
        type=_mapping,
        action="append",
        default=[],
        help="the column for a role, as in input=question; may be repeated",
    )
    group.add_argument("--encoding", metavar="NAME", help="of text files (default: utf-8)")
    group.add_argument("--config", metavar="NAME", help="configuration of a Hub dataset")
    group.add_argument("--split", metavar="NAME", help="split of a Hub dataset (default: train)")
    group.add_argument("--shard", metavar="I/N", type=_shard, help="use only part I of N, from 0/N")


def read_options(args: argparse.Namespace) -> "ReadOptions | None":
    from disco_py.data import ReadOptions

    options = ReadOptions(
        dict(args.column), args.encoding or "utf-8", args.config, args.split, args.shard
    )
    return None if options == ReadOptions() else options


def _mapping(text: str) -> tuple[str, str]:
    role, _, column = text.partition("=")
    if not role or not column:
        raise argparse.ArgumentTypeError("write ROLE=COLUMN, as in input=question")
    return role.strip(), column


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) > sys.maxsize:
        raise argparse.ArgumentTypeError("write a whole number, 0 or more")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise argparse.ArgumentTypeError("write I/N with I from 0 to N-1, as in 0/4")
    return int(index), int(count)


def _data(args: argparse.Namespace) -> None:
    from itertools import islice

    from disco_py.cli.console import out, say
    from disco_py.data import open_data, show
    from disco_py.task.resolve import resolve_tokenizer

    task = task_from(args, args.task)
    tokenizer = resolve_tokenizer(task.tokenizer)
    corpus = open_data(
        args.data, task.data, tokenizer, task.model.context_length, read_options(args)
    )
    if args.json:
        for example in islice(corpus.examples(), args.limit):
            sys.stdout.writelines(show.json_line(example))
    else:
        say(show.LEGEND, style="dim")
        for example in islice(corpus.examples(), SHOWN if args.limit is None else args.limit):
            out.print(show.coloured(example, tokenizer), end="\n\n")
    sys.stdout.flush()
    say(f"Read as {', '.join(corpus.counts.formats)}: {corpus}")


def _cache(args: argparse.Namespace) -> None:
    from rich.filesize import decimal

    from disco_py.cli.console import say
    from disco_py.data import cache
    from disco_py.files import cache_root
    from disco_py.participant.pretrained import cached_files

    listings = cache.clear() if args.action == "clear" else cache.entries()
    if args.action == "list":
        for entry in listings:
            print(printable(f"{decimal(entry.size):>10}  {entry.tokens:>13,} tokens  {entry.name}"))
    models = cached_files()
    total = decimal(sum(entry.size for entry in listings) + sum(models.values()))
    for path, size in models.items():
        if args.action == "clear":
            path.unlink(missing_ok=True)
        else:
            print(f"{decimal(size):>10}  {'pretrained model':>20}  {path.name}")
    verb = "Removed {} from {}" if args.action == "clear" else "{} in {}"
    say(verb.format(total, cache_root()))


def _train_tokenizer(args: argparse.Namespace) -> None:
    from disco_py.cli.console import say
    from disco_py.data import read_texts
    from disco_py.files import require_empty
    from disco_py.task.bpe import train_bpe

    folder = Path(args.out)
    require_empty(folder, "the tokenizer")
    tokenizer = train_bpe(read_texts(args.data, read_options(args)), args.vocab_size)
    tokenizer.save(folder)
    say(f'Saved {tokenizer.vocab_size:,} tokens. Use them in a task as "tokenizer": "{folder}".')
