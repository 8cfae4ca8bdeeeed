"""The terminal. Results go to standard output; summaries, progress and logs to standard error."""

from rich.console import Console

from disco_py.errors import printable

# Markup is off: what is printed includes users' and models' text.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def say(text: str, style: str | None = None) -> None:
    """Print a line for the person at the terminal."""
    err.print(printable(text), style=style)
