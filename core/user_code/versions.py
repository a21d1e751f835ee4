"""The versions of a project that one party has accepted, kept so that each round can run under the code of its time.

A version is a copy of the config and of the user's own Python files. It is only ever made from files on this machine,
and only used if it still has the hashes that the chain names.
"""

import atexit
import difflib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

from fedledger.config.schema import Config
from fedledger.errors import BadInput, Malformed, TaskFault
from fedledger.protocol.document import Document, Hash, Hex, from_hex, to_hex
from fedledger.storage.atomic import write_durably
from fedledger.user_code.loading import code_hash
from fedledger.user_code.sources import Sources

log = logging.getLogger(__name__)

# A task may read data from this many folders above its code, as in `Path(__file__).parents[2] / "data"`.
_FOLDERS_ABOVE = 2
_MIRROR_PREFIX = "fedledger-kept-project-"


class ProjectVersion(NamedTuple):
    """The hashes of one version's terms and code, and the rounds that its terms state."""

    config: str
    code: str
    rounds: int

    @classmethod
    def of(cls, config: Config) -> Self:
        """The version that a project's files are now."""
        return cls(config.terms.hash, code_hash(config.code_files), config.terms.rounds)


class _Copy(Document):
    """One kept version. `files` holds each file's bytes, by the path that it had."""

    config: Path
    code: Hash
    files: dict[Path, Hex]


class ProjectVersions:
    """One party's versions of one federation's project. `own` is the copy that it was started with, if any."""

    def __init__(self, home: Path | None, address: str, own: Config | None = None) -> None:
        """Without a `home`, they lie in the user's state directory, where the sender of a run's folder cannot write."""
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "fedledger"
        self._folder = (home or state) / "versions" / address.lower()
        self.own = own
        self._restored: dict[Path, Config] = {}

    def keep(self, config: Config, replace: bool = True) -> None:
        """Keeps a copy of a project as it is now, without its data. It may `replace` one of the same version."""
        version = ProjectVersion.of(config)
        path = self._folder / _file_name(version)
        if path.is_file() and not replace:
            return
        files = {_absolute(file): to_hex(file.read_bytes()) for file in (config.path, *_code_files(config))}
        if Config.load(config.path).terms.hash != version.config:
            raise BadInput(f"{config.path} was edited just now; start again")
        copy = _Copy(config=config.path, code=version.code, files=files)
        write_durably(path, copy.encode())
        self._restored.pop(path, None)

    def find(self, version: ProjectVersion) -> Config | None:
        """A config for this version whose code can be run, or None if this party holds none.

        Failing that, a copy whose terms differ only in their rounds will do, so more rounds need no new files.
        """
        for held in self._candidates(version):
            terms = held.terms.model_copy(update={"rounds": version.rounds})
            if terms.hash == version.config and _code_of(held) == version.code:
                return held.model_copy(update={"terms": terms})
        return None

    def _candidates(self, version: ProjectVersion) -> Iterator[Config]:
        """The copies that may be this version, those with its very terms first."""
        own = [self.own] if self.own else []
        yield from (config for config in own if config.terms.hash == version.config)
        copies = dict(self._copies())
        # A new version may have come as a folder of code alone, with the data still beside an older one.
        folders = [*(config.path.parent for config in own), *(copy.config.parent for copy in copies.values())]
        for path in sorted(copies, key=lambda path: path.name != _file_name(version)):
            if copies[path].code == version.code:
                if path not in self._restored or not self._restored[path].path.is_file():
                    self._restored[path] = self._restore(copies[path], folders)
                yield self._restored[path]
        yield from own

    def _copies(self) -> Iterator[tuple[Path, _Copy]]:
        for path in sorted(self._folder.glob("*.json")):
            try:
                yield path, _Copy.decode(path.read_bytes())
            except Malformed as error:
                log.warning("%s is damaged, so keep that version of the project again: %s", path, error)

    def _restore(self, copy: _Copy, other_folders: Iterable[Path]) -> Config:
        """Writes a copy to a temporary folder, with links to whatever lies around the original, such as its data."""
        common = Path(os.path.commonpath([file.parent for file in copy.files]))
        top = [common, *common.parents][: _FOLDERS_ABOVE + 1][-1]
        mirror = Path(tempfile.mkdtemp(prefix=_MIRROR_PREFIX)).resolve()
        atexit.register(shutil.rmtree, mirror, ignore_errors=True)

        def mirrored(path: Path) -> Path:
            return mirror / path.relative_to(top)

        for file, contents in copy.files.items():
            mirrored(file).parent.mkdir(parents=True, exist_ok=True)
            mirrored(file).write_bytes(from_hex(contents))
        for folder in {folder for file in copy.files for folder in file.parents if folder.is_relative_to(top)}:
            _link_entries(folder, mirrored(folder))
        for folder in other_folders:
            _link_entries(folder, mirrored(copy.config.parent))
        return Config.load(mirrored(copy.config))


def is_restored(config: Config) -> bool:
    """Whether a config lies in the temporary folder of a kept version, which goes when its process ends."""
    return any(part.startswith(_MIRROR_PREFIX) for part in config.path.parts)


def code_difference(before: Config, after: Config) -> list[str]:
    """The lines of a unified diff between two projects' own Python files."""
    old, new = _texts(before), _texts(after)
    lines: list[str] = []
    for name in sorted(old | new):
        lines += difflib.unified_diff(old.get(name, []), new.get(name, []), name, name, "before", "after", lineterm="")
    return lines


def _texts(config: Config) -> dict[str, list[str]]:
    return {
        os.path.relpath(file, config.path.parent): file.read_text("utf-8", "replace").splitlines()
        for file in _code_files(config)
    }


def _code_files(config: Config) -> list[Path]:
    return [file for entry in config.code_files for file in Sources(entry).followed]


def _file_name(version: ProjectVersion) -> str:
    return f"{version.code[2:18]}-{version.config[2:18]}.json"


def _code_of(config: Config) -> str | None:
    """The hash of a config's code as it is on disk now, or None if it is gone or does not compile."""
    try:
        return code_hash(config.code_files)
    except (BadInput, TaskFault) as error:
        log.debug("%s is no version of the project: %s", config.path, error)
        return None


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))


def _link_entries(source: Path, target: Path) -> None:
    """Links into `target` whatever `source` has and it lacks, but no Python file, which may be of another version."""
    try:
        entries = list(source.iterdir())
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        log.debug("nothing is linked from %s: %s", source, error)
        return
    for entry in entries:
        link = target / entry.name
        if entry.suffix != ".py" and entry.name != "__pycache__" and not os.path.lexists(link):
            link.symlink_to(entry)
