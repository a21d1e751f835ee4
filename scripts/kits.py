"""`provision` and `start`: a deployment in one command for the owner, and one for each party."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedledger.reporting.rows import Row, counted
from fedledger.scripts.console import commands, say
from fedledger.scripts.options import ConfigFile, Device, TensorBoard, on_device
from fedledger.scripts.output import table

if TYPE_CHECKING:
    from fedledger.storage.kit import Kit

app = commands()


@app.command()
def provision(
    config: ConfigFile,
    out: Annotated[Path, typer.Option(help="A new folder for the kits; or the earlier one, to add a party.")],
    again: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A party whose kit was lost before it enrolled.")
    ] = None,
    project_only: Annotated[
        bool, typer.Option("--project-only", help="Write no kits, but copies of the project to send with an amendment.")
    ] = False,
) -> None:
    """Write a kit for each party: the project, the addresses, TLS and a one-time token."""
    from fedledger.aggregator.provisioning import kits

    if project_only:
        for_sites, for_officials = kits.write_projects(config, out)
        say(f"For the sites: {for_sites}")
        say(f"For the aggregator and the auditors: {for_officials}")
        return
    done = kits.provision(config, out, again or ())
    if done.written:
        say(f"Wrote {counted(len(done.written), 'kit')} in {out}:")
        table([_row(kit) for kit in done.written], ("kit", "role", "name", "node", "needs"))
        say("Give each party its own folder, by a channel that keeps it secret. Each then runs, in any order:")
        say("  fedledger start KIT")
    else:
        say(f"Every party already has its kit from {out}")
    if done.added_to_earlier:
        say("The earlier kits are unchanged. New terms, code or sites take effect through `fedledger amend`.")


def _row(kit: "Kit") -> Row:
    settings, needs = kit.settings, None
    if settings.url:
        needs = f"to be reachable at {settings.url}"
    elif kit.data and not (kit.data.is_relative_to(kit.path) and kit.data.exists()):
        needs = f"its data at {settings.data}"
    return {"kit": kit.path.name, "role": settings.role, "name": settings.name, "node": settings.index, "needs": needs}


@app.command()
def start(
    kit: Annotated[Path, typer.Argument(metavar="KIT", help="Your folder, of those that provision wrote.")],
    accept_auditors: Annotated[
        bool, typer.Option("--accept-auditors", help="Accept the aggregator and auditors named since you joined.")
    ] = False,
    device: Device = None,
    tensorboard: TensorBoard = None,
) -> None:
    """Run the party whose kit this is. It makes its key and enrols on first start, and resumes on any later one."""
    from fedledger.scripts.parties import run_party
    from fedledger.storage.kit import Kit

    with on_device(device):
        run_party(Kit(kit), accept_auditors, tensorboard)


if __name__ == "__main__":
    app()
