"""Options that several commands share."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from disco_py.task.schema import Task

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
Handler = Callable[[argparse.Namespace], None]


def add_command(
    commands: Commands, name: str, run: Handler, summary: str
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(run=run)
    return parser


def add_task(parser: argparse.ArgumentParser, nargs: str | None = None) -> None:
    parser.add_argument(
        "task", metavar="TASK", nargs=nargs, help="an id in the registry, or a task's JSON file"
    )
    parser.add_argument(
        "--registry", metavar="FILE", help="use this registry, not the built-in one"
    )
    add_overrides(parser)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        metavar="FIELD=VALUE",
        action="append",
        default=[],
        help="override a field, as in federation.rounds=12; may be repeated",
    )


def task_from(args: argparse.Namespace, name: str) -> "Task":
    from disco_py.task.registry import load_task

    return load_task(name, registry=args.registry, overrides=args.set)


def add_sources(parser: argparse.ArgumentParser, flag: str, help: str, required: bool) -> None:
    parser.add_argument(
        flag, metavar="SRC", nargs="+", action="extend", required=required, help=help
    )


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", required=True, help="the run goes in DIR/<task id>")
    add_sources(parser, "--eval-data", "public data, a sample of which is scored each round", False)
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="seeds the run")


def add_dp_budget(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dp-budget",
        type=float,
        metavar="EPSILON",
        help="the most this data may spend over all runs (default: its first task's epsilon)",
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda, cuda:1, mps (default: the best)"
    )
