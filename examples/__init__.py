"""Projects that ship with the package. Each has a `federation.toml`, and most a `task.py` and a README."""

from importlib.resources import files
from pathlib import Path

from fedledger.config.loading import suggestion
from fedledger.errors import BadInput

NAMES = ("starter", "hospitals", "cifar", "segmentation", "next-word", "lora", "banks", "bank-and-partner", "demo")


def copy_example(name: str, folder: Path, data: Path | None = None) -> list[str]:
    """Copies an example project into `folder`, links `data` there, and returns the names written."""
    if name not in NAMES:
        raise BadInput(f"--example: there is no {name!r}; {suggestion(name, NAMES)}")
    if data and not data.is_dir():
        raise BadInput(f"--data: {data} is no folder; name the one that holds the example's data")
    sources = [entry for entry in files(__package__).joinpath(name).iterdir() if entry.is_file()]
    names = sorted(source.name for source in sources)
    if data:
        names.append("data")
    taken = [written for written in names if (folder / written).exists()]
    if taken:
        raise BadInput(f"{folder / taken[0]} exists, and is never overwritten; name another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for source in sources:
        (folder / source.name).write_bytes(source.read_bytes())
    if data:
        (folder / "data").symlink_to(data.resolve())
    return names
