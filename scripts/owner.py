"""`deploy`, `admit` and `extend`: the owner's commands."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedledger.errors import BadInput
from fedledger.scripts.console import commands, say
from fedledger.scripts.options import (
    DEFAULT_RPC,
    Address,
    AddressIfUrl,
    ConfigFile,
    Key,
    KeyIfUrl,
    Rpc,
    Run,
    StoreUrl,
    confirmations,
    target,
    unlock,
)

app = commands()


class Role(StrEnum):
    NODE = "node"
    AUDITOR = "auditor"
    AGGREGATOR = "aggregator"


@app.command()
def deploy(
    config: ConfigFile,
    key: Key,
    aggregator: Annotated[str, typer.Option(help="Its address or keystore.")],
    auditor: Annotated[list[str], typer.Option(help="Its address or keystore; give this once for each.")],
    out: Annotated[Path, typer.Option(help="A new folder, for the aggregator to work in.")],
    store: StoreUrl = None,
    rpc: Rpc = DEFAULT_RPC,
) -> None:
    """Put the agreement on chain, and print the contract's address."""
    from fedledger.aggregator.founding import Founding
    from fedledger.config import Config
    from fedledger.contracts.connection import Connection
    from fedledger.contracts.membership import fund_official
    from fedledger.folder import Folder
    from fedledger.learning.task import Task
    from fedledger.wire.keys import address_of

    parties = [address_of(party) for party in (aggregator, *auditor)]
    founding, owner, connection = Founding(Task(Config.load(config))), unlock(key), Connection.to(rpc, confirmations())
    (folder := Folder(out)).check_store(store)
    with folder.claim():
        folder.keep_store_url(store)
        federation = founding.deploy(connection, folder, owner, parties[0], parties[1:])
    for party in parties:
        fund_official(federation, owner, party)
    say(federation.address)


@app.command()
def admit(
    accounts: Annotated[
        list[str], typer.Argument(help="Addresses or keystores. Nodes get their indices in this order.")
    ],
    key: Key,
    address: Address,
    role: Role = Role.NODE,
    replacing: Annotated[str | None, typer.Option(help="The auditor whose seat a new one takes.")] = None,
    rpc: Rpc = DEFAULT_RPC,
) -> None:
    """Give accounts a role and, on the embedded chain, funds. Also readmits a node, or replaces an official."""
    from fedledger.contracts.membership import admit_node, replace_aggregator, seat_auditor
    from fedledger.wire.keys import address_of

    if (replacing and role is not Role.AUDITOR) or (len(accounts) > 1 and (replacing or role is Role.AGGREGATOR)):
        raise BadInput("a replacement names one account, with --role aggregator or with --role auditor --replacing")
    parties, owner, trail = list(map(address_of, accounts)), unlock(key), target(rpc, address, None).trail()
    for party in parties:
        if role is Role.NODE:
            say(f"{party} is node {admit_node(trail, owner, party)}")
        elif role is Role.AUDITOR:
            seat_auditor(trail, owner, party, replacing and address_of(replacing))
            say(f"{party} is an auditor")
        else:
            replace_aggregator(trail, owner, party)
            say(f"{party} is the aggregator")


@app.command()
def extend(
    run: Run,
    rounds: Annotated[int, typer.Argument(min=1, help="How many more.")],
    rewards: Annotated[float, typer.Option(min=0, max=1e6, help="Ether to add to the nodes' pool.")] = 0,
    address: AddressIfUrl = None,
    key: KeyIfUrl = None,
) -> None:
    """Open a finished run for more rounds."""
    from fedledger.contracts import membership, values
    from fedledger.lab.federation.keyring import official_key

    with (named := target(run, address, key)).writable() as trail:
        membership.extend(trail, named.key or official_key(named.folder, "owner"), rounds, values.wei(rewards))
    say(f"The run now has {trail.extended_to} rounds; start the nodes, or `fedledger run`, again")


if __name__ == "__main__":
    app()
