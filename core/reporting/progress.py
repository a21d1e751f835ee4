"""How long work tells its caller where it stands."""

from collections.abc import Callable

# Called with what is being done, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], None]


def silent(label: str, done: int, total: int) -> None:
    """Reports progress to nobody."""
