"""Loads and hashes the user's own Python files."""

import importlib.util
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from modulefinder import ModuleFinder
from pathlib import Path
from types import ModuleType

from fedledger.document import sha256
from fedledger.errors import BadInput, Failure, TaskFault


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """Marks an exception as the user's own, so that its traceback is shown."""
    try:
        yield
    except Failure:
        raise
    except (Exception, SystemExit) as error:
        raise TaskFault(f"{what} raised {type(error).__name__}: {error}") from error


def load_module(path: Path, key: str = "task") -> ModuleType:
    """Runs a file as a module. It may import the files beside it, as a script could."""
    _require(path, key)
    name = f"fedledger_user_{sha256(bytes(path))[2:14]}"
    module = ModuleType(name)
    module.__file__ = str(path)
    sys.modules[name] = module
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    with users_code(path.name):
        # Compiled from source every time: cached bytecode is not what the agreement hashes.
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    return module


def code_hash(paths: Sequence[Path]) -> str:
    """One hash over these files and the files beside them that they import, whatever their line ends."""
    sources = []
    for path in paths:
        _require(path, "task")
        finder = ModuleFinder(path=[str(path.parent)])
        with users_code(path.name):
            finder.run_script(str(path))
        for name, module in sorted(finder.modules.items()):
            file = getattr(module, "__file__", None)
            if file and file.endswith(".py"):
                sources.append((name, importlib.util.decode_source(Path(file).read_bytes())))
    return sha256(json.dumps(sources).encode())


def _require(path: Path, key: str) -> None:
    if path.suffix != ".py" or not path.is_file():
        raise BadInput(f"{key}: no Python file at {path}; paths in the config are relative to the config")
