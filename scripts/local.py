"""`demo`, `init` and `run`: a whole federation on this machine."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from fedledger.errors import Failure
from fedledger.reporting.progress import silent
from fedledger.scripts.console import commands, progress_bar, say
from fedledger.scripts.options import ConfigFile, Device, GpuShare, Ray, StoreUrl, TensorBoard, on_device
from fedledger.scripts.output import table
from fedledger.scripts.summary import summarise

app = commands()


@app.command()
def demo(
    out: Annotated[Path | None, typer.Option(help="The run's folder; a temporary one if left out.")] = None,
    seed: Annotated[int, typer.Option(help="Picks the cheaters, the trigger and its class.")] = 0,
    cheating_aggregator: Annotated[
        bool, typer.Option("--cheating-aggregator", help="Honest nodes, and an aggregator that the contract catches.")
    ] = False,
) -> None:
    """Run a small federation with cheaters in it, offline."""
    from fedledger.lab.demo import run_cheating_aggregator, run_demo

    out = out or Path(tempfile.mkdtemp(prefix="fedledger-demo-"))
    if cheating_aggregator:
        return summarise(run_cheating_aggregator(out, seed, silent, say))
    with progress_bar() as progress:
        run, cheaters = run_demo(out, seed, progress)
    rows = [node | {"really": cheaters.get(node["index"], "honest")} for node in run.nodes]
    table(rows, ("index", "really", "status", "reputation", "stake", "escrow", "penalties"))
    summarise(run)
    penalised = {node["index"]: penalty["offence"] for node in run.nodes for penalty in node["penalties"]}
    if penalised != cheaters:
        raise Failure("the contracts did not penalise exactly the cheaters")


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    example: Annotated[
        str, typer.Option(help="starter, hospitals, cifar, segmentation, next-word, lora, banks or bank-and-partner.")
    ] = "starter",
    data: Annotated[Path | None, typer.Option(help="The example's data, which its README describes.")] = None,
) -> None:
    """Write a task.py and a federation.toml, ready to run."""
    from fedledger.examples import copy_example

    say(f"Wrote {', '.join(copy_example(example, folder, data))} in {folder}. Next, in that folder:")
    if (folder / "split.py").is_file():
        say("  python split.py")
    say("  fedledger run federation.toml --out run")


@app.command()
def run(
    config: ConfigFile,
    out: Annotated[Path, typer.Option(help="The run's folder. Naming it again resumes the run.")],
    workers: Annotated[int | None, typer.Option(min=1, help="Processes that train; one a core if left out.")] = None,
    device: Device = None,
    ray: Ray = None,
    gpu_share: GpuShare = 0,
    store: StoreUrl = None,
    tensorboard: TensorBoard = None,
) -> None:
    """Run the chain, the aggregator, the nodes and an auditor on this machine."""
    from fedledger.allocator import reuse_freed_memory
    from fedledger.lab import run_federation

    reuse_freed_memory()
    with on_device(device), progress_bar() as progress:
        finished = run_federation(
            config,
            out,
            workers=workers,
            ray=ray,
            gpu_share=gpu_share,
            store=store,
            tensorboard=tensorboard,
            progress=progress,
        )
    summarise(finished)


if __name__ == "__main__":
    app()
