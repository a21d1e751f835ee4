"""`audit export` and `audit check`: a model's certificate, for people outside the federation."""

from pathlib import Path
from typing import Annotated

import typer

from fedledger.errors import BadInput, Failure
from fedledger.scripts.console import commands, progress_bar, say
from fedledger.scripts.options import AddressIfUrl, FolderIfUrl, Head, KeyIfUrl, NodeIfFolder, OwnConfig, Run, target

app = commands()


@app.command()
def export(
    run: Run,
    out: Annotated[Path, typer.Option(help="A new folder.")],
    node: NodeIfFolder = None,
    head: Head = None,
    config: OwnConfig = None,
    address: AddressIfUrl = None,
    key: KeyIfUrl = None,
    folder: FolderIfUrl = None,
) -> None:
    """Verify, and write the model with a signed certificate and an ML-BOM. A node gets proof of its own part."""
    from fedledger.auditor.exports import certificate
    from fedledger.auditor.verdict import VerificationFailed
    from fedledger.auditor.verifier import Verifier
    from fedledger.contracts.embedded.chain import EmbeddedChain
    from fedledger.simulation.keyring import own_key, role_key

    certificate.require_empty(out)
    named = target(run, address, key, folder)
    signer = named.key or (role_key(named.folder, "auditor") if node is None else own_key(named.folder, node))
    verdict = None
    if named.key or node is not None:
        # A folder's snapshot is only an index, so what is signed comes from its journal.
        ledger = named.ledger(EmbeddedChain.replay(named.folder.chain) if named.folder and not named.url else None)
        round, as_auditor = ledger.tip, signer.address in ledger.auditors
        if not as_auditor and signer.address not in ledger.node_at:
            raise BadInput(f"{signer.address} is no auditor or node of this federation; use one's keystore")
    else:
        as_auditor = True
    if as_auditor:
        verifier = Verifier(named, named.config(config))
        with progress_bar() as progress:
            verdict = verifier.whole(head, progress)
        if verdict.fault:
            raise VerificationFailed(verdict)
        round, ledger = verdict.last_round, verifier.audit.ledger
    if not round:
        raise Failure("no round has been finalised yet, so there is no model to certify")
    certificate.export(named.required_store(ledger), signer, round, verdict, out)
    say(f"Wrote the model of round {round} to {out}, signed by {signer.address}")
    _tell_skipped(verdict.skipped if verdict else {})


@app.command()
def check(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder that export wrote.")],
    chain: Annotated[
        str | None, typer.Option(help="The chain's URL, or the run's folder, to check it against.")
    ] = None,
) -> None:
    """Check an export, with no key and no access to any update."""
    from fedledger.auditor.exports import certificate

    found = certificate.check(folder)
    if chain:
        certificate.check_on_chain(found, target(chain, found.chain.contract, None).ledger())
    say(f"Signed by {found.signer.address}: round {found.chain.round} of {found.chain.contract}")
    _tell_skipped(found.skipped)
    say("The chain agrees" if chain else "Anyone can sign such a folder: know that address, or give --chain")


def _tell_skipped(skipped: dict[str, str]) -> None:
    for name, reason in skipped.items():
        say(f"The signer's audit skipped {name}: {reason}")


if __name__ == "__main__":
    app()
