"""`deploy` and `admit`: the owner's commands."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedledger.scripts.console import commands, say
from fedledger.scripts.options import DEFAULT_RPC, Address, ConfigFile, Key, Rpc, target, unlock

app = commands()


class Role(StrEnum):
    NODE = "node"
    AUDITOR = "auditor"


@app.command()
def deploy(
    config: ConfigFile,
    key: Key,
    aggregator: Annotated[str, typer.Option(help="Its address or keystore.")],
    auditor: Annotated[list[str], typer.Option(help="Its address or keystore; give this once for each.")],
    out: Annotated[Path, typer.Option(help="A new folder, for the aggregator to work in.")],
    rpc: Rpc = DEFAULT_RPC,
) -> None:
    """Put the agreement on chain, and print the contract's address."""
    from fedledger.aggregator.founding import Founding
    from fedledger.config import Config
    from fedledger.contracts.connection import Connection
    from fedledger.folder import Folder
    from fedledger.learning.task import Task
    from fedledger.wire.keys import address_of

    parties = [address_of(party) for party in (aggregator, *auditor)]
    founding, owner, connection = Founding(Task(Config.load(config))), unlock(key), Connection.to(rpc)
    for party in parties:
        connection.fund(owner, party)
    with (folder := Folder(out)).claim():
        say(founding.deploy(connection, folder, owner, parties[0], parties[1:]).address)


@app.command()
def admit(
    accounts: Annotated[
        list[str], typer.Argument(help="Addresses or keystores. Nodes get their indices in this order.")
    ],
    key: Key,
    address: Address,
    role: Role = Role.NODE,
    rpc: Rpc = DEFAULT_RPC,
) -> None:
    """Give accounts a role and, on the embedded chain, funds. Also readmits a suspended node."""
    from fedledger.contracts.membership import admit_auditor, admit_node
    from fedledger.wire.keys import address_of

    parties, owner, trail = list(map(address_of, accounts)), unlock(key), target(rpc, address, None).trail()
    for party in parties:
        if role is Role.NODE:
            say(f"{party} is node {admit_node(trail, owner, party)}")
        else:
            admit_auditor(trail, owner, party)
            say(f"{party} is an auditor")


if __name__ == "__main__":
    app()
