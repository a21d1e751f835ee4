"""Loads and hashes the user's own Python files."""

import importlib.util
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from modulefinder import ModuleFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from fedledger.errors import BadInput, Failure, TaskFault
from fedledger.protocol.document import sha256
from fedledger.protocol.versions import PROTOCOL
from fedledger.user_code.import_guard import import_guard
from fedledger.user_code.sources import Sources


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """Marks an exception as the user's own, so that its traceback is shown.

    The code sees no command-line arguments, so `argparse` in it takes its defaults, alike for every party.
    """
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    except Failure:
        raise
    except (Exception, SystemExit) as error:
        raise TaskFault(f"{what} raised {type(error).__name__}: {error}") from error
    finally:
        sys.argv = arguments


def load_module(path: Path, key: str = "task") -> ModuleType:
    """Runs a file as a module. It may import the files beside it, as a script could.

    From then on it can load only the files of the user's that `code_hash` covers, and only as they are now.
    """
    _require(path, key)
    import_guard().cover(Sources(path))
    name = _module_name(path)
    module = ModuleType(name)
    module.__file__ = str(path)
    sys.modules[name] = module
    sys.path[:] = [str(path.parent), *(entry for entry in sys.path if entry != str(path.parent))]
    with users_code(path.name):
        # Compiled from source every time: cached bytecode is not what the agreement hashes.
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    return module


def _module_name(path: Path) -> str:
    """The file's own name where that is free, so that a data loader's spawned worker can import its classes."""
    holder = sys.modules.get(path.stem)
    if path.stem.isidentifier() and (holder is None or getattr(holder, "__file__", None) == str(path)):
        return path.stem
    return f"fedledger_user_{sha256(bytes(path))[2:14]}"


def code_hash(paths: Sequence[Path], protocol: int = PROTOCOL) -> str:
    """One hash over these files and the user's own files that they import, whatever their line ends. It runs none.

    Protocol version 1 covered only the modules and regular packages beside each file. Those come first, and as they
    did then, so a project that has no others has the same hash in every version.
    """
    listed = []
    for path in paths:
        _require(path, "task")
        beside = _beside(path)
        listed += beside
        if protocol > 1:
            sources, known = Sources(path), {file for _, file in beside}
            others = [(name, file) for file, name in (sources.followed | sources.packaged).items() if file not in known]
            listed += sorted(others, key=lambda other: (other[0], _text(other[1])))
    return sha256(json.dumps([(name, _text(file)) for name, file in listed]).encode())


class _RegularModuleFinder(ModuleFinder):
    """Skips a folder with no `__init__.py`, on which the standard library's finder fails."""

    def find_module(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return super().find_module(*arguments, **keywords)
        except AttributeError:
            raise ImportError from None


def _beside(path: Path) -> list[tuple[str, Path]]:
    finder = _RegularModuleFinder(path=[str(path.parent)])
    with users_code(path.name):
        finder.run_script(str(path))
    files = {name: getattr(module, "__file__", None) for name, module in finder.modules.items()}
    return [(name, Path(file)) for name, file in sorted(files.items()) if file and file.endswith(".py")]


def _text(file: Path) -> str:
    with users_code(f"reading {file.name}"):
        return importlib.util.decode_source(file.read_bytes())


def _require(path: Path, key: str) -> None:
    if path.suffix != ".py" or not path.is_file():
        raise BadInput(f"{key}: no Python file at {path}; paths in the config are relative to the config")
