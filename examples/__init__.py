"""Projects that ship with the package. Each is a `task.py` and a `federation.toml`."""

from importlib.resources import files
from pathlib import Path

from fedledger.errors import BadInput

FILES = ("task.py", "federation.toml")


def copy_example(name: str, folder: Path) -> None:
    if taken := [file for file in FILES if (folder / file).exists()]:
        raise BadInput(f"{folder / taken[0]} exists, and is never overwritten; name another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for file in FILES:
        (folder / file).write_bytes(files(__package__).joinpath(name, file).read_bytes())
