"""`disco tasks`."""

import argparse
import json

from disco_py.cli.options import Commands, add_command, add_task, task_from


def register(commands: Commands) -> None:
    parser = add_command(commands, "tasks", _tasks, "list the registry, or check and show one task")
    add_task(parser, nargs="?")
    parser.add_argument("--schema", action="store_true", help="print the JSON Schema of task files")


def _tasks(args: argparse.Namespace) -> None:
    from disco_py.errors import printable
    from disco_py.task.registry import json_schema, load_registry, load_task

    if args.schema:
        print(json.dumps(json_schema(), indent=2))
    elif args.task:
        from disco_py.task.base import resolve_base
        from disco_py.task.resolve import resolve_tokenizer

        task = task_from(args, args.task)
        tokenizer = resolve_tokenizer(task.tokenizer)
        resolve_base(task, tokenizer, weights=False)
        if task.data.chat_template or any(text for _, text in task.data.templates):
            from disco_py.data.formats import check_templates

            check_templates(task.data, tokenizer)
        print(json.dumps(task.model_dump(mode="json"), indent=2))
    else:
        tasks = [load_task(task, overrides=args.set) for task in load_registry(args.registry)]
        rows = [("ID", "MODEL", "TOKENIZER", "ROUNDS", "TITLE")] + [
            (t.id, t.model.name, t.tokenizer, str(t.federation.rounds), t.title) for t in tasks
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print(printable("  ".join(map(str.ljust, row, widths)).rstrip()))
