"""Examples as `disco data` prints them."""

import tempfile
from collections.abc import Iterable, Iterator
from itertools import groupby

from rich.text import Text

from disco_py.data.packing import IGNORED, Tokens
from disco_py.errors import printable
from disco_py.task.tokenizer import Tokenizer

LEGEND = "Trained text is green; masked text is dim and «in angle quotes»."
SHOWN_TOKENS = 400


def json_line(example: Iterable[Tokens]) -> Iterator[str]:
    """`{"input_ids": [...], "labels": [...]}` in pieces, since a document may be of any length."""
    with tempfile.SpooledTemporaryFile(2**22, "w+") as labels:
        yield '{"input_ids": ['
        for number, part in enumerate(example):
            ids, marks = (", " * bool(number) + str(side)[1:-1] for side in part.T.tolist())
            labels.write(marks)
            yield ids
        yield '], "labels": ['
        labels.seek(0)
        yield from iter(lambda: labels.read(2**20), "")
        yield "]}\n"


def coloured(example: Iterable[Tokens], tokenizer: Tokenizer) -> Text:
    """The start of an example. Quotes as well as colour mark the mask, so it survives a pipe."""
    parts = iter(example)
    head = next(parts)
    hidden = len(head[SHOWN_TOKENS:]) + sum(map(len, parts))
    text = Text()
    for masked, run in groupby(head[:SHOWN_TOKENS].tolist(), lambda token: token[1] == IGNORED):
        words = printable(tokenizer.decode([token[0] for token in run]))
        text.append(f"«{words}»" if masked else words, "dim" if masked else "green")
    if hidden:
        text.append(f" ... and {hidden:,} more tokens", "italic")
    return text
