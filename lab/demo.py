"""The demo: a real federation with cheaters in it."""

from pathlib import Path

from fedledger.config import Config
from fedledger.errors import BadInput
from fedledger.examples import copy_example
from fedledger.folder import Folder
from fedledger.lab.federation.run import Run, run_federation
from fedledger.progress import Progress


def run_demo(out: Path, seed: int, progress: Progress) -> tuple[Run, dict[int, str]]:
    """Gives the run, and the offence of each node that really cheated in it."""
    folder = Folder(out)
    config = folder.path / "project" / "federation.toml"
    with folder.claim():
        if not config.exists():
            copy_example("demo", config.parent)
            with config.open("a", encoding="utf-8") as file:
                file.write(f"seed = {seed}\n")
    if (earlier := Config.load(config).terms.seed) != seed:
        raise BadInput(f"{out} holds the demo with seed {earlier}; name another folder")
    run = run_federation(config, out, progress=progress)

    from fedledger.learning.task import Task

    return run, dict(Task(Config.load(config)).module.CHEATERS)
