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
    from fedledger.auditor.verifier import examine
    from fedledger.lab.federation.keyring import official_key, own_key

    certificate.require_empty(out)
    trail = (named := target(run, address, key, folder)).trail()
    signer = named.key or (official_key(named.folder, "auditor") if node is None else own_key(named.folder, node))
    round, checks = trail.tip, list[str]()
    if signer.address in trail.auditors:
        with progress_bar() as progress:
            verdict = examine(named, config, head, progress)
        if verdict.fault:
            raise VerificationFailed(verdict)
        verdict.require_whole("certificate")
        round, checks, trail = verdict.last_round, verdict.passed, named.trail()
    elif signer.address not in trail.node_at:
        raise BadInput(f"{signer.address} is no auditor or node of this federation; use one's keystore")
    if not round:
        raise Failure("no round has been finalised yet, so there is no model to certify")
    certificate.export(named.required_archive(trail), signer, round, checks, out)
    say(f"Wrote the model of round {round} to {out}, signed by {signer.address}")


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
        certificate.check_on_chain(found, target(chain, found.chain.contract, None).trail())
    say(f"Signed by {found.signer.address}: round {found.chain.round} of {found.chain.contract}")
    say("The chain agrees" if chain else "Anyone can sign such a folder: know that address, or give --chain")


if __name__ == "__main__":
    app()
