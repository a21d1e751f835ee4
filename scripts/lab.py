"""`lab`: attack and defence experiments."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from fedledger.scripts.console import commands, progress_bar, say
from fedledger.scripts.options import Csv, Device, GpuShare, Json, Ray, on_device
from fedledger.scripts.output import show, table

app = commands("Compare attacks and defences on simulated federations.")

Out = Annotated[Path | None, typer.Option(help="Beside the file if left out. Naming it again resumes.")]
Workers = Annotated[int | None, typer.Option(min=1, help="Experiments at a time; one a core if left out.")]


@app.command()
def run(
    grid: Annotated[Path, typer.Argument(help="A grid.toml, or a file that names systems.")],
    out: Out = None,
    workers: Workers = None,
    device: Device = None,
    ray: Ray = None,
    gpu_share: GpuShare = 0,
) -> None:
    """Run attacks by defences by splits by seeds, or systems beside their controls, and write a table."""
    from fedledger.lab import run_grid

    # Each cell would announce its chain and its size.
    logging.getLogger("fedledger").setLevel(logging.WARNING)
    out = out or grid.with_name(f"{grid.stem}-results")
    with on_device(device), progress_bar() as progress:
        rows = run_grid(grid, out, workers=workers, ray=ray, gpu_share=gpu_share, progress=progress)
    figures = ("accuracy", "attack_success", "honest_left_out", "honest_penalised", "cheaters_penalised")
    columns = ("attack", "defence", "split", "seed", *figures) if "attack" in rows[0] else list(rows[0])
    table(rows, columns)
    say(f"The whole table and any plots are in {out}")


@app.command()
def leakage(
    plan: Annotated[Path, typer.Argument(help="A federation.toml, to which you may add attacks and defences.")],
    out: Out = None,
    workers: Workers = None,
) -> None:
    """Attack one node's privacy under each defence, and write a table and a sheet of pictures."""
    from fedledger.lab import run_leakage

    out = out or plan.with_name(f"{plan.stem}-leakage")
    with progress_bar() as progress:
        rows = run_leakage(plan, out, workers=workers, progress=progress)
    columns = ("attack", "defence", "accuracy", "psnr", "guess_psnr", "auc", "likeness")
    table(rows, [name for name in columns if name in rows[0]])
    say(f"The whole table and any pictures are in {out}")


@app.command()
def labels(
    config: Annotated[Path, typer.Argument(help="A federation.toml of a table that is split by columns.")],
    out: Annotated[Path | None, typer.Option(help="A new folder; beside the file if left out.")] = None,
) -> None:
    """Attack the labels from a partner's row sets or gradients, and write a table."""
    from fedledger.lab.leakage.labels import run_label_attacks

    logging.getLogger("fedledger").setLevel(logging.WARNING)
    out = out or config.with_name(f"{config.stem}-labels")
    with progress_bar() as progress:
        rows = run_label_attacks(config, out, progress)
    table(rows, list(rows[0]))
    say(f"The table is in {out}")


@app.command()
def certify(
    plan: Annotated[Path, typer.Argument(help="A federation.toml, to which you may add a method.")],
    out: Out = None,
    workers: Workers = None,
) -> None:
    """Train an ensemble on disjoint parts of the data, and write its certified accuracy."""
    from fedledger.lab import run_certified

    logging.getLogger("fedledger").setLevel(logging.WARNING)
    out = out or plan.with_name(f"{plan.stem}-certified")
    with progress_bar() as progress:
        table(run_certified(plan, out, workers=workers, progress=progress), ("radius", "certified_accuracy"))
    say(f"The curve and each part's run are in {out}")


@app.command("list")
def list_methods(as_json: Json = False, as_csv: Csv = False) -> None:
    """Name every attack, defence and split, with its paper and settings."""
    from fedledger.lab.catalogue import catalogue

    show(catalogue(), as_json, as_csv, ("kind", "name", "settings", "about"))


if __name__ == "__main__":
    app()
