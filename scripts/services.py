"""`chain`, `aggregator` and `node`: each party's own long-running process."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from fedledger.scripts.console import commands, progress_bar, say
from fedledger.scripts.options import (
    DEFAULT_RPC,
    Address,
    ConfigFile,
    Host,
    Key,
    Port,
    Rpc,
    TlsCert,
    TlsKey,
    node_folder,
    target,
    unlock,
)

app = commands()


@app.command()
def chain(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The chain's folder.")],
    owner: Annotated[str | None, typer.Option(help="The address or keystore that a new chain funds.")] = None,
    host: Host = "127.0.0.1",
    port: Port = 8545,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Serve the embedded chain over JSON-RPC."""
    from fedledger.contracts.embedded.chain import EmbeddedChain
    from fedledger.contracts.embedded.rpc import Rpc
    from fedledger.wire.keys import address_of
    from fedledger.wire.server import Listener, serve

    listener = Listener(host, port, tls_cert, tls_key)
    EmbeddedChain.create(folder, [address_of(owner)] if owner else [])
    with EmbeddedChain.open(folder) as embedded, serve(Rpc(embedded).app(), listener) as url:
        say(f"chain {embedded.chain_id} at {url}")
        with suppress(KeyboardInterrupt):
            threading.Event().wait()


@app.command()
def aggregator(
    config: ConfigFile,
    key: Key,
    folder: Annotated[Path, typer.Option(help="The folder that deploy wrote.")],
    rpc: Rpc = DEFAULT_RPC,
    host: Host = "127.0.0.1",
    port: Port = 8600,
    url: Annotated[str | None, typer.Option(help="The URL that members dial, if not host and port.")] = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Run the rounds, then go on serving models and the audit trail until stopped."""
    from fedledger.aggregator.loop import Aggregator
    from fedledger.aggregator.service import await_overturn, run_rounds, serving
    from fedledger.config import Config
    from fedledger.folder import Folder
    from fedledger.learning.task import Task
    from fedledger.wire.server import Listener

    listener, own, signer = Listener(host, port, tls_cert, tls_key), Folder(folder), unlock(key)
    task, trail = Task(Config.load(config)), target(rpc, None, None, folder).trail()
    with own.claim(), serving(running := Aggregator(task, trail, own, signer), signer, listener, url) as announced:
        say(f"aggregator at {announced}")
        running.post_bond()
        with progress_bar() as progress:
            run_rounds(running, progress)
        say(f"finished after round {trail.tip}; still serving members and auditors")
        with suppress(KeyboardInterrupt):
            await_overturn(running)


@app.command()
def node(
    config: ConfigFile,
    key: Key,
    address: Address,
    rpc: Rpc = DEFAULT_RPC,
    data: Annotated[Path | None, typer.Option(help="This site's data, as node.data.")] = None,
    folder: Annotated[
        Path | None, typer.Option(help="For its last answer and receipts; beside the keystore if left out.")
    ] = None,
    relay: Annotated[bool, typer.Option("--relay", help="Let the aggregator post the commitments.")] = False,
    accept_auditors: Annotated[
        bool, typer.Option("--accept-auditors", help="Let auditors appointed since it joined take its stake too.")
    ] = False,
) -> None:
    """Stake, then train in every round until the federation has finished."""
    from fedledger.config import Config
    from fedledger.node.site import Site

    own, signer = Config.load(config), unlock(key)
    trail = target(rpc, address, None).trail()
    if accept_auditors:
        trail.federation.send(signer, "acceptAuditors")
    Site(own, trail, signer, node_folder(key, folder), data, relay).run()


if __name__ == "__main__":
    app()
