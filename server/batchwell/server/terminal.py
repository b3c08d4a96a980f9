"""Text for a terminal. Names come from files, so they must not reach it as markup or control characters."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

_UNWRAPPED = 10_000


def printable(text: str) -> str:
    """`text` on one line, with whatever a terminal would act on, or could not show, as an escape."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def printable_lines(text: str) -> str:
    """The same for a message of several lines, indented so that none can pass for another message."""
    return "\n  ".join(map(printable, text.split("\n")))


def plain_console(*, stderr: bool = False) -> "Console":
    """A console that reads no markup in strings, and wraps lines only on a terminal."""
    from rich.console import Console

    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED
    return console
