"""Writes a project for the benchmarks of site audits."""

import shutil
from pathlib import Path
from typing import Any

import tomli_w

FASHION_MNIST = "/usr/share/datasets/fashion-mnist"


def write_project(folder: Path, kind: str, source: str | None, size: int, roles: dict[int, str], **terms: Any) -> Path:
    """Returns the config's path. `terms` are its other keys."""
    folder.mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("task.py"), folder)
    source = source or (FASHION_MNIST if kind == "image" else None)
    params = {"kind": kind, "size": size, "roles": {str(node): role for node, role in roles.items()}}
    config = {"task": "task.py", "params": params | ({"source": source} if source else {})} | terms
    (folder / "federation.toml").write_text(tomli_w.dumps(config))
    return folder / "federation.toml"
