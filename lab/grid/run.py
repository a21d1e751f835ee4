"""Runs a grid's cells in parallel, and gathers their results."""

import json
from pathlib import Path

from joblib import Parallel, delayed

from fedledger.disk import write_durably
from fedledger.errors import BadInput
from fedledger.folder import exclusive
from fedledger.lab.federation.run import cores
from fedledger.lab.grid.cell import attack_success, play, result_of
from fedledger.lab.grid.plan import Cell, read_grid
from fedledger.lab.grid.plots import plot
from fedledger.progress import Progress
from fedledger.rows import Row, csv_text


def run_cells(grid: Path, out: Path, workers: int | None, progress: Progress) -> list[Row]:
    cells = read_grid(grid)
    if out.exists() and not (out / "cells").is_dir() and (out.is_file() or any(out.iterdir())):
        raise BadInput(f"{out} already holds something else; name a new or empty folder")
    (out / "cells").mkdir(parents=True, exist_ok=True)
    with exclusive(out / "cells"):
        waiting = [cell for cell in cells if result_of(cell, out) is None]
        progress("Cells", len(cells) - len(waiting), len(cells))
        pool = Parallel(max(1, min(workers or cores(), len(waiting))), return_as="generator_unordered", batch_size=1)
        for done, _ in enumerate(pool(delayed(play)(cell, out) for cell in waiting), len(cells) - len(waiting) + 1):
            progress("Cells", done, len(cells))
        rows = [_row(cell, out) for cell in cells]
        write_durably(out / "table.json", json.dumps(rows, indent=1).encode())
        write_durably(
            out / "table.csv", csv_text([{key: row[key] for key in row if key != "curve"} for row in rows]).encode()
        )
        plot(rows, out)
    return rows


def _row(cell: Cell, out: Path) -> Row:
    result, baseline = result_of(cell, out), result_of(cell.baseline, out)
    assert result
    success, unattacked = attack_success(cell, out) or (None, None)
    return {
        "attack": str(cell.attack),
        "defence": cell.defence,
        "split": cell.split,
        "seed": cell.seed,
        "accuracy": result.accuracy,
        "unattacked_accuracy": baseline and baseline.accuracy,
        "attack_success": success,
        "unattacked_success": unattacked,
        **result.model_dump(exclude={"caught"}),
        "cheaters_caught": len(result.caught),
        "rounds_to_catch": sorted(result.caught.values()),
        "cell": cell.name,
    }
