"""The folder that an experiment writes, and its parts run in parallel."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from joblib import Parallel, delayed

from fedledger.disk import write_durably
from fedledger.errors import BadInput
from fedledger.folder import exclusive
from fedledger.lab.federation.run import cores
from fedledger.progress import Progress
from fedledger.rows import Row, csv_text

Part = TypeVar("Part")


@contextmanager
def claimed(out: Path, parts: str) -> Iterator[None]:
    """`parts` is the folder inside `out` by which an earlier attempt is known."""
    if out.exists() and not (out / parts).is_dir() and (out.is_file() or any(out.iterdir())):
        raise BadInput(f"{out} already holds something else; name a new or empty folder")
    (out / parts).mkdir(parents=True, exist_ok=True)
    with exclusive(out / parts):
        yield


def in_parallel(
    work: Callable[[Part], None],
    waiting: Sequence[Part],
    total: int,
    workers: int | None,
    progress: Progress,
    label: str,
) -> None:
    progress(label, total - len(waiting), total)
    pool = Parallel(max(1, min(workers or cores(), len(waiting))), return_as="generator_unordered", batch_size=1)
    for done, _ in enumerate(pool(map(delayed(work), waiting)), total - len(waiting) + 1):
        progress(label, done, total)


def write_table(rows: list[Row], out: Path) -> None:
    """The learning curves are too wide for the CSV."""
    write_durably(out / "table.json", json.dumps(rows, indent=1).encode())
    narrow = [{key: row[key] for key in row if key != "curve"} for row in rows]
    write_durably(out / "table.csv", csv_text(narrow).encode())
