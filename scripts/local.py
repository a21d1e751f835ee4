"""`demo`, `init` and `run`: a whole federation on this machine."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedledger.errors import Failure
from fedledger.progress import silent
from fedledger.scripts.console import commands, progress_bar, say
from fedledger.scripts.options import ConfigFile, Device, GpuShare, Ray, StoreUrl, TensorBoard, on_device
from fedledger.scripts.output import table

if TYPE_CHECKING:
    from fedledger.lab import Run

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
        return _summarise(run_cheating_aggregator(out, seed, silent, say))
    with progress_bar() as progress:
        run, cheaters = run_demo(out, seed, progress)
    rows = [node | {"really": cheaters.get(node["index"], "honest")} for node in run.nodes]
    table(rows, ("index", "really", "status", "reputation", "stake", "penalties"))
    _summarise(run)
    if {node["index"]: it["offence"] for node in run.nodes for it in node["penalties"]} != cheaters:
        raise Failure("the contracts did not penalise exactly the cheaters")


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    example: Annotated[str, typer.Option(help="starter, hospitals, cifar, next-word or lora.")] = "starter",
    data: Annotated[Path | None, typer.Option(help="The example's data, which its README describes.")] = None,
) -> None:
    """Write a task.py and a federation.toml, ready to run."""
    from fedledger.examples import copy_example

    say(f"Wrote {', '.join(copy_example(example, folder, data))} in {folder}. Next, in that folder:")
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
    from fedledger.lab import run_federation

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
    if penalised := [node for node in finished.nodes if node["penalties"]]:
        table(penalised, ("index", "name", "status", "slashed", "penalties"))
    _summarise(finished)


def _summarise(run: "Run") -> None:
    last, privacy = run.rounds[-1], run.terms.privacy
    metrics = "".join(f", {name} {value:.4g}" for name, value in last["metrics"].items() if value is not None)
    say(f"Rounds:    {run.verdict.rounds}{metrics}")
    say(f"Penalised: {sum(bool(node['penalties']) for node in run.nodes)} of {len(run.nodes)} nodes")
    for screen, caveat in run.caveats.items():
        say(f"Screen {screen} held back: {caveat}")
    if privacy:
        outside = "; the penalties lie outside it" if privacy.penalties else ""
        unit = f"whole node{outside}" if run.terms.central else "record"
        say(f"Privacy:   epsilon {last['epsilon']:.4g} at delta {privacy.delta:g} for each {unit}")
    else:
        say("Privacy:   no guarantee; the config has no [privacy] table")
    if hiding := run.terms.aggregation.hiding:
        say(f"Hidden:    hiding = {hiding!r} gives up screens, robust rules, fraud proofs and tracing")
    outcome = "verified" if run.verdict.verified else "partly checked"
    say(f"Audit:     {outcome}, by {len(run.verdict.passed)} checks; the chain's head is {run.verdict.head}")
    for check, reason in run.verdict.skipped.items():
        say(f"Skipped:   {check} {reason}")
    say(f"Model:     {run.folder / 'model.safetensors'}")
    say(f"Report:    {run.folder / 'report.html'}")


if __name__ == "__main__":
    app()
