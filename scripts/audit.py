"""`audit`: verify a run, ask about it, and act on it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedledger.scripts import backdoors, disputes, exports, influence, site_audit
from fedledger.scripts.console import commands, complain, progress_bar, say
from fedledger.scripts.options import (
    AddressIfUrl,
    Csv,
    FolderIfUrl,
    Head,
    Json,
    KeyIfUrl,
    OwnConfig,
    Run,
    require_new,
    target,
)
from fedledger.scripts.output import show, tell_verdict

if TYPE_CHECKING:
    from fedledger.auditor.queries import Queries

app = commands("Verify a run, ask about it, and act on it.")
app.add_typer(disputes.app)
app.add_typer(backdoors.app)
app.add_typer(exports.app)
app.add_typer(site_audit.app)
app.add_typer(influence.app)


@app.command()
def verify(
    run: Run,
    head: Head = None,
    config: OwnConfig = None,
    address: AddressIfUrl = None,
    key: KeyIfUrl = None,
    folder: FolderIfUrl = None,
    as_json: Json = False,
) -> None:
    """Replay every round against the chain. Exits 1 if a check fails, and 3 if one had to be skipped."""
    from fedledger.allocator import reuse_freed_memory
    from fedledger.auditor.verifier import examine

    reuse_freed_memory()
    named = target(run, address, key, folder)
    with progress_bar() as progress:
        verdict = examine(named, config, head, progress)
    if as_json:
        show({"verified": verdict.verified} | verdict.model_dump(), True, False)
    else:
        tell_verdict(verdict)
    raise typer.Exit(verdict.exit_status)


@app.command()
def report(
    run: Run,
    out: Annotated[Path | None, typer.Option(help="report.html, in the run's folder or here, if left out.")] = None,
    valued: Annotated[bool, typer.Option("--influence", help="Add each node's Shapley value.")] = False,
    head: Head = None,
    config: OwnConfig = None,
    address: AddressIfUrl = None,
    key: KeyIfUrl = None,
    folder: FolderIfUrl = None,
) -> None:
    """Verify, and write the verdict and the trail as one HTML page."""
    from fedledger.auditor.queries import Queries
    from fedledger.auditor.report.page import require_free, write_report, write_unchecked
    from fedledger.auditor.verifier import Verifier

    named = target(run, address, key, folder)
    if out is None and named.kit:
        out = named.kit.report
    out = out or (named.folder.report if named.folder and not named.url else Path("report.html"))
    require_free(out)
    values = influence.influence_of(named, config) if valued else None
    try:
        verifier = Verifier(named, named.config(config))
        with progress_bar() as progress:
            verdict = verifier.whole(head, progress)
        write_report(out, verdict, Queries(named, verifier.ledger) if verifier.ledger else None, values)
    except Exception as error:
        # An earlier page must not stand for an audit that could not be done.
        if out.exists():
            write_unchecked(out, str(error))
        raise
    tell_verdict(verdict)
    say(f"Wrote {out}")
    raise typer.Exit(int(verdict.fault is not None))


@app.command()
def rounds(
    run: Run,
    address: AddressIfUrl = None,
    key: KeyIfUrl = None,
    folder: FolderIfUrl = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """List the rounds."""
    columns = ("round", "included", "excluded", "missing", "gas", "epsilon", "metrics")
    show(_queries(run, address, key, folder).rounds(), as_json, as_csv, columns)


@app.command()
def round(
    run: Run,
    number: int,
    address: AddressIfUrl = None,
    key: KeyIfUrl = None,
    folder: FolderIfUrl = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """Show one round's commitments, weights, evidence and transactions."""
    show(_queries(run, address, key, folder).round(number), as_json, as_csv)


@app.command()
def nodes(
    run: Run,
    address: AddressIfUrl = None,
    key: KeyIfUrl = None,
    folder: FolderIfUrl = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """List the nodes."""
    columns = ["index", "name", "address", "status", "reputation", "stake", "escrow", "slashed", "penalties"]
    rows = _queries(run, address, key, folder).nodes()
    if not (as_json or as_csv):
        columns = [name for name in columns if name not in ("escrow", "slashed") or any(row[name] for row in rows)]
    show(rows, as_json, as_csv, columns)


@app.command()
def node(
    run: Run,
    name: Annotated[str, typer.Argument(metavar="ID", help="An index, an address or a site's name.")],
    trigger: Annotated[Path | None, typer.Option(help="Write the trigger found against it to this file.")] = None,
    address: AddressIfUrl = None,
    key: KeyIfUrl = None,
    folder: FolderIfUrl = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """Show one node's rounds, and the evidence against it."""
    from fedledger.storage.atomic import write_durably

    queries = _queries(run, address, key, folder)
    row = queries.node(name)
    require_new(trigger)
    if trigger:
        write_durably(trigger, queries.trigger(row["index"]))
    if not (as_json or as_csv or row["slashed"]):
        del row["slashed"]
    show(row, as_json, as_csv)


@app.command()
def model(
    run: Run,
    file: Path,
    address: AddressIfUrl = None,
    key: KeyIfUrl = None,
    folder: FolderIfUrl = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """Find the round that made a weights file."""
    show(_queries(run, address, key, folder).model(file), as_json, as_csv)


def _queries(run: str, address: str | None, key: Path | None, folder: Path | None) -> "Queries":
    from fedledger.auditor.queries import Queries

    queries = Queries(target(run, address, key, folder))
    if queries.ledger.halted:
        complain(f"the aggregator has stopped: {queries.ledger.halted}", "warning")
    return queries


if __name__ == "__main__":
    app()
