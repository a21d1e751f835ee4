"""`audit`: verify a run, ask about it, and vote on its penalties."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedledger.scripts.console import commands, progress_bar, say
from fedledger.scripts.options import AddressIfUrl, Csv, FolderIfUrl, Json, KeyIfUrl, Run, target
from fedledger.scripts.output import show

if TYPE_CHECKING:
    from fedledger.auditor.queries import Queries
    from fedledger.auditor.verdict import Verdict

app = commands("Verify a run, ask about it, and vote on its penalties.")

OwnConfig = Annotated[Path | None, typer.Option(help="Your own copy of federation.toml; its task is run.")]
Head = Annotated[str | None, typer.Option(help="A block hash that you saw earlier, which the chain must still hold.")]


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
    """Replay every round against the chain."""
    from fedledger.auditor.verifier import examine

    named = target(run, address, key, folder)
    with progress_bar() as progress:
        verdict = examine(named, config, head, progress)
    if as_json:
        show({"verified": verdict.verified} | verdict.model_dump(), True, False)
    else:
        _tell(verdict)
    raise typer.Exit(int(verdict.fault is not None))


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
    from fedledger.lab.federation.keyring import auditor_key

    named = target(run, address, key, folder)
    signer = named.key or auditor_key(named.folder)
    with progress_bar() as progress:
        verdict = examine(named, config, head, progress)
    _tell(verdict)
    with named.writable() as trail:
        for index, ballot in settling.settle(trail, signer, verdict, forfeit or ()).items():
            say(f"Voted to {ballot} on node {index}")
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
    columns = ("index", "name", "address", "status", "reputation", "stake", "slashed", "penalties")
    show(_queries(run, address, key, folder).nodes(), as_json, as_csv, columns)


@app.command()
def node(
    run: Run,
    name: Annotated[str, typer.Argument(metavar="ID", help="An index, an address or a site's name.")],
    address: AddressIfUrl = None,
    key: KeyIfUrl = None,
    folder: FolderIfUrl = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """Show one node's rounds, and the evidence against it."""
    show(_queries(run, address, key, folder).node(name), as_json, as_csv)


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

    return Queries(target(run, address, key, folder))


def _tell(verdict: "Verdict") -> None:
    if verdict.fault:
        say(f"FAILED at {verdict.fault}")
        say(f"{verdict.rounds} rounds passed before it; nothing after it was checked")
        return
    say(f"{'Verified' if verdict.verified else 'Partly checked'}: {verdict.rounds} rounds")
    say(f"Passed: {', '.join(verdict.passed)}")
    for name, reason in verdict.skipped.items():
        say(f"Skipped {name}: {reason}")
    given = "holds the head that you gave" if verdict.head_given else "was given no earlier head to hold it to (--head)"
    say(f"The chain ends at {verdict.head}, and {given}")


if __name__ == "__main__":
    app()
