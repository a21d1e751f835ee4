"""The `audit` commands that act on the trail: settle, watch, dispute, trace and repair."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedledger.errors import BadInput, Failure
from fedledger.scripts.console import commands, complain, progress_bar, say
from fedledger.scripts.options import (
    AddressIfUrl,
    FolderIfUrl,
    Head,
    Json,
    KeyIfUrl,
    OwnConfig,
    Run,
    node_folder,
    target,
)
from fedledger.scripts.output import show, tell_verdict

if TYPE_CHECKING:
    from eth_account.signers.local import LocalAccount

    from fedledger.auditor.target import Target

app = commands()


@app.command()
def settle(
    run: Run,
    forfeit: Annotated[list[int] | None, typer.Option(help="A node whose stake you deliberately vote to take.")] = None,
    head: Head = None,
    config: OwnConfig = None,
    address: AddressIfUrl = None,
    key: KeyIfUrl = None,
    folder: FolderIfUrl = None,
) -> None:
    """Verify, then confirm or reject each penalty, and approve the rounds that replayed."""
    from fedledger.auditor import settling
    from fedledger.auditor.verifier import examine

    signer = _signer(named := target(run, address, key, folder))
    with progress_bar() as progress:
        verdict = examine(named, config, head, progress)
    tell_verdict(verdict)
    with named.writable() as trail:
        for index, ballot in settling.settle(trail, signer, verdict, forfeit or ()).items():
            say(f"Voted to {ballot} on node {index}")
    raise typer.Exit(int(verdict.fault is not None))


@app.command()
def watch(
    run: Annotated[str, typer.Argument(metavar="URL", help="The chain's URL.")],
    config: Annotated[Path, typer.Option(help="Your own copy of federation.toml; its task is run.")],
    key: Annotated[Path, typer.Option(help="An auditor's keystore.")],
    report: Annotated[Path, typer.Option(help="The page to keep current.")] = Path("report.html"),
    address: AddressIfUrl = None,
    folder: FolderIfUrl = None,
) -> None:
    """Follow a live federation: replay each round, vote on its penalties, and dispute it if it is wrong."""
    from fedledger.auditor import watching
    from fedledger.config import Config

    named = target(run, address, key, folder)
    with progress_bar() as progress:
        watching.watch(named, _signer(named), Config.load(config), report, progress)
    say("The federation has finished, and every round that stands is approved")


@app.command()
def dispute(
    run: Run,
    round: int,
    withheld: Annotated[
        bool, typer.Option("--withheld", help="Vote without a replay: the aggregator will not serve it.")
    ] = False,
    config: OwnConfig = None,
    address: AddressIfUrl = None,
    key: KeyIfUrl = None,
    folder: FolderIfUrl = None,
    receipts: Annotated[
        Path | None, typer.Option("--node-folder", help="A node's folder, if not beside its keystore.")
    ] = None,
) -> None:
    """Dispute one round: as an auditor by replaying it, or as a node by its receipt. Exits 1 if no fault is found."""
    from fedledger.auditor import disputes
    from fedledger.auditor.verifier import Verifier
    from fedledger.contracts.archive import Archive
    from fedledger.receipts import Receipts

    signer = _signer(named := target(run, address, key, folder))
    with named.writable() as trail:
        trail.finalised(round)
        if key and signer.address in trail.node_at:
            kept = Receipts(node_folder(key, receipts), trail.federation.domain)
            return say(str(disputes.dispute_with_receipt(trail, signer, round, kept)))
        if withheld:
            return say(str(disputes.impeach(trail, signer, round)))
        with progress_bar() as progress:
            verdict = (verifier := Verifier(named, named.config(config))).follow(progress, through=round)
        tell_verdict(verdict)
        if not (verdict.fault and verdict.fault.of_a_round):
            raise Failure(f"nothing to dispute up to round {round}")
        say(str(disputes.dispute(Archive(trail, verifier.audit.archive.source), signer, verdict.fault.round)))


@app.command()
def trace(
    run: Run,
    examples: Annotated[Path, typer.Argument(help="A safetensors file with inputs, and their true labels.")],
    charge: Annotated[bool, typer.Option("--charge", help="Put the named nodes to the contract.")] = False,
    config: OwnConfig = None,
    address: AddressIfUrl = None,
    key: KeyIfUrl = None,
    folder: FolderIfUrl = None,
    as_json: Json = False,
) -> None:
    """Name the nodes and rounds that taught the model its wrong answers on some examples."""
    from fedledger.auditor import tracing
    from fedledger.auditor.audit import Audit

    named = target(run, address, key, folder)
    with progress_bar() as progress:
        found = tracing.trace(Audit(named, named.trail(), named.config(config)), examples, progress)
    rows = [{"node": node, "rounds": list(it), "highest": max(it.values()) / 1000} for node, it in found.named.items()]
    show(found.model_dump() if as_json else rows, as_json, False, ("node", "rounds", "highest"))
    if charge:
        with named.writable() as trail:
            for node, outcome in tracing.charge(trail, _signer(named), found).items():
                complain(f"node {node}: {outcome}")


@app.command()
def repair(
    run: Run,
    nodes: Annotated[list[int], typer.Argument(help="The indices of the nodes to take out.")],
    out: Annotated[Path, typer.Option(help="The .safetensors file to write.")],
    config: OwnConfig = None,
    address: AddressIfUrl = None,
    key: KeyIfUrl = None,
    folder: FolderIfUrl = None,
) -> None:
    """Write a model without some nodes' influence, and record on chain where it came from."""
    from fedledger.auditor import tracing
    from fedledger.auditor.audit import Audit
    from fedledger.document import from_hex

    signer = _signer(named := target(run, address, key, folder))
    with named.writable() as trail, progress_bar() as progress:
        if signer.address not in trail.auditors:
            raise BadInput(f"{signer.address} is no auditor of this federation; use an auditor's keystore")
        repaired = tracing.repair(Audit(named, trail, named.config(config)), nodes, out, progress)
        trail.federation.send(signer, "recordRepair", from_hex(repaired), trail.tip, sorted(set(nodes)))
    say(f"Wrote {out}, and recorded {repaired} as round {trail.tip}'s model without nodes {sorted(set(nodes))}")


def _signer(named: "Target") -> "LocalAccount":
    from fedledger.lab.federation.keyring import official_key

    return named.key or official_key(named.folder, "auditor")


if __name__ == "__main__":
    app()
