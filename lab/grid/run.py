"""Runs a grid's cells in parallel, and gathers their results."""

from functools import partial
from pathlib import Path

from fedledger.errors import Failure
from fedledger.lab.grid.cell import result_of, run_cell, unattacked_success
from fedledger.lab.grid.plan import Cell, read_grid
from fedledger.lab.grid.plots import plot
from fedledger.lab.results import claimed, in_parallel, write_table
from fedledger.reporting.progress import Progress
from fedledger.reporting.rows import Row
from fedledger.simulation.backends.ray_cluster import Cluster


def run_cells(grid: Path, out: Path, workers: int | Cluster | None, progress: Progress) -> list[Row]:
    """Runs the cells that have no result in `out` yet, writes the table and plots, and returns the table."""
    cells = read_grid(grid)
    with claimed(out, "cells"):
        waiting = [cell for cell in cells if result_of(cell, out) is None]
        in_parallel(partial(run_cell, out=out), waiting, len(cells), workers, progress, "Cells")
        rows = [_row(cell, out) for cell in cells]
        write_table(rows, out)
        plot(rows, out)
    return rows


def _row(cell: Cell, out: Path) -> Row:
    result, baseline = result_of(cell, out), result_of(cell.baseline, out)
    if result is None:
        raise Failure(f"a cell left no result in {out}; on a cluster, every machine must share that folder")
    unattacked = None if baseline is None or result.attack_success is None else unattacked_success(cell, out)
    return {
        "attack": str(cell.attack),
        "defence": cell.defence,
        "split": cell.split,
        "seed": cell.seed,
        "accuracy": result.accuracy,
        "unattacked_accuracy": baseline and baseline.accuracy,
        "attack_success": result.attack_success,
        "unattacked_success": unattacked,
        **result.model_dump(exclude={"caught"}),
        "cheaters_caught": len(result.caught),
        "rounds_to_catch": sorted(result.caught.values()),
        "cell": cell.name,
    }
