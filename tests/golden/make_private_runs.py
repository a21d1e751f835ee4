"""Writes `private_runs.tar.xz`: tiny runs whose noise no seed fixes. Run it again only when the protocol changes."""

import tarfile
import tempfile
from pathlib import Path

from fedledger.lab import run_federation
from fedledger.storage.run_directory import RunDirectory

HERE = Path(__file__).resolve().parent
SETTINGS = {
    "central": 'nodes_per_round = 3\nprivacy = { mode = "central", epsilon = 8.0 }',
    "central-sparse": 'privacy = { mode = "central", epsilon = 8.0, kept_share = 0.5 }',
    "local": 'privacy = { mode = "local", epsilon = 8.0 }',
    "local-masking": 'privacy = { mode = "local", epsilon = 8.0 }\naggregation = { hiding = "masking" }',
}


def make(folder, settings):
    config = folder / "project" / "federation.toml"
    with RunDirectory(folder).claim():
        config.parent.mkdir()
    config.write_text(f'task = "task.py"\nnodes = 4\nrounds = 2\n{settings}\n', "utf-8")
    config.with_name("task.py").write_bytes((HERE / "task.py").read_bytes())
    run_federation(config, folder, workers=1)


def anonymous(member):
    member.uname = member.gname = ""
    return None if "__pycache__" in member.name or member.name.endswith((".log", ".html")) else member


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work, tarfile.open(HERE / "private_runs.tar.xz", "w:xz") as archive:
        for name, settings in SETTINGS.items():
            make(Path(work, name), settings)
            archive.add(Path(work, name), name, filter=anonymous)
