"""The `audit` commands that act on the trail: settle, watch and dispute."""

from pathlib import Path
from typing import Annotated

import typer

from fedledger.errors import BadInput, Failure
from fedledger.scripts.console import commands, progress_bar, say
from fedledger.scripts.options import (
    AddressIfUrl,
    FolderIfUrl,
    Head,
    KeyIfUrl,
    OwnConfig,
    Run,
    auditor_key,
    node_folder,
    target,
)
from fedledger.scripts.output import tell_verdict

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
    from fedledger.aggregator.evidence import withhold_pay
    from fedledger.auditor import settlement
    from fedledger.auditor.verifier import Verifier
    from fedledger.contracts.verified_store import VerifiedStore

    named = target(run, address, key, folder)
    signer, verifier = auditor_key(named), Verifier(named, named.config(config))
    with progress_bar() as progress:
        verdict = verifier.whole(head, progress)
    tell_verdict(verdict)
    with named.writable() as ledger:
        if not verdict.fault and verdict.replayed(ledger.tip) and signer.address in ledger.auditors:
            withhold_pay(
                VerifiedStore(ledger, verifier.audit.verified_store.source),
                signer,
                verifier.audit.computation_at(ledger.tip),
            )
        for index, ballot in settlement.settle(ledger, signer, verdict, forfeit or ()).items():
            say(f"Voted to {ballot} on node {index}")
    raise typer.Exit(int(verdict.fault is not None))


@app.command()
def watch(
    run: Annotated[str, typer.Argument(metavar="URL", help="The chain's URL, or an auditor's kit.")],
    config: OwnConfig = None,
    key: Annotated[Path | None, typer.Option(help="An auditor's keystore.")] = None,
    report: Annotated[Path, typer.Option(help="The page to keep current.")] = Path("report.html"),
    address: AddressIfUrl = None,
    folder: FolderIfUrl = None,
) -> None:
    """Follow a live federation: replay each round, vote on its penalties, and dispute it if it is wrong."""
    from fedledger.auditor import watch

    named = target(run, address, key, folder)
    own = named.config(config)
    if own is None:
        raise BadInput("watch replays every round, which needs your own copy of federation.toml; give --config")
    with progress_bar() as progress:
        watch.watch(named, auditor_key(named), own, report, progress)
    say("Every round of this auditor's time has been judged, and none is to come")


@app.command()
def dispute(
    run: Run,
    round: int,
    withheld: Annotated[
        bool, typer.Option("--withheld", help="Vote to overturn it and take the bond, without a replay.")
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
    from fedledger.contracts.verified_store import VerifiedStore
    from fedledger.storage.receipts import Receipts

    named = target(run, address, key, folder)
    signer = auditor_key(named)
    with named.writable() as ledger:
        ledger.finalised(round)
        home = receipts or named.home or (node_folder(key, None) if key else None)
        if home and signer.address in ledger.node_at:
            kept = Receipts(home, ledger.federation.domain)
            return say(str(disputes.dispute_with_receipt(ledger, signer, round, kept)))
        if withheld:
            return say(str(disputes.impeach(ledger, signer, round)))
        verifier = Verifier(named, named.config(config))
        with progress_bar() as progress:
            verdict = verifier.follow(progress, through=round)
        tell_verdict(verdict)
        if verdict.fault and verdict.fault.unavailable:
            raise Failure(
                "a file that is missing or altered may be the doing of a disk or the network, so no vote was cast; if "
                "you know that the aggregator withholds it, give --withheld"
            )
        if not (verdict.fault and (verdict.fault.of_a_round or verdict.fault.blameless)):
            raise Failure(f"nothing to dispute up to round {round}")
        say(str(disputes.object_to(VerifiedStore(ledger, verifier.audit.verified_store.source), signer, verdict.fault)))


if __name__ == "__main__":
    app()
