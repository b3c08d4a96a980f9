"""How a download or a load reports how far it has come."""

from collections.abc import Callable

# Gets a dataset's name or a URL, its bytes done and its bytes in all. It may raise, to cancel.
Progress = Callable[[str, int, int], None]
