"""`lab`: attack and defence experiments."""

from pathlib import Path
from typing import Annotated

import typer

from fedledger.scripts.console import commands, progress_bar, say
from fedledger.scripts.options import Csv, Json
from fedledger.scripts.output import show, table

app = commands("Compare attacks and defences on simulated federations.")


@app.command()
def run(
    grid: Annotated[Path, typer.Argument(help="A grid.toml.")],
    out: Annotated[Path | None, typer.Option(help="Beside the grid if left out. Naming it again resumes.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Cells at a time; one a core if left out.")] = None,
) -> None:
    """Run attacks by defences by splits by seeds, and write a table and plots."""
    from fedledger.lab import run_grid

    out = out or grid.with_name(f"{grid.stem}-results")
    with progress_bar() as progress:
        rows = run_grid(grid, out, workers=workers, progress=progress)
    figures = ("accuracy", "attack_success", "honest_left_out", "honest_penalised", "cheaters_penalised")
    table(rows, ("attack", "defence", "split", "seed", *figures))
    say(f"The whole table and its plots are in {out}")


@app.command("list")
def list_methods(as_json: Json = False, as_csv: Csv = False) -> None:
    """Name every attack, rule, screen and split, with its paper and settings."""
    from fedledger.lab.catalogue import catalogue

    show(catalogue(), as_json, as_csv, ("kind", "name", "settings", "about"))


if __name__ == "__main__":
    app()
