"""Every party's key in a run on one machine. They guard only the embedded chain's play money."""

import secrets
from functools import cache
from typing import Literal, Self

from eth_account import Account
from eth_account.signers.local import LocalAccount

from fedledger.contracts.ledger import Ledger
from fedledger.errors import BadInput
from fedledger.protocol.document import Document, Hash, to_hex
from fedledger.storage.run_directory import RunDirectory

_FILE = "keys.json"


@cache
def account(key: str) -> LocalAccount:
    """The account of a private key."""
    opened: LocalAccount = Account.from_key(key)
    return opened


class Keyring(Document):
    """The private keys of all parties, which `run` keeps in its folder."""

    format: Literal[1] = 1
    owner: Hash
    aggregator: Hash
    auditor: Hash
    nodes: list[Hash]

    @classmethod
    def of(cls, folder: RunDirectory) -> Self:
        """Reads a run's keys."""
        path = folder.private / _FILE
        if not path.is_file():
            raise BadInput(f"{folder.private} holds no {_FILE}; only a folder that `fedledger run` wrote has one")
        return cls.decode(path.read_bytes())

    def with_new_aggregator(self, folder: RunDirectory) -> Self:
        """Replaces the aggregator's key, on disk too."""
        keys = self.model_copy(update={"aggregator": to_hex(secrets.token_bytes(32))})
        folder.write(folder.private / _FILE, keys.encode())
        return keys

    def with_nodes(self, folder: RunDirectory, nodes: int) -> Self:
        """Adds a key for each seat that an amendment has added."""
        if nodes <= len(self.nodes):
            return self
        added = [to_hex(secrets.token_bytes(32)) for _ in range(nodes - len(self.nodes))]
        keys = self.model_copy(update={"nodes": [*self.nodes, *added]})
        folder.write(folder.private / _FILE, keys.encode())
        return keys

    @classmethod
    def create(cls, folder: RunDirectory, nodes: int) -> None:
        """Writes new keys, unless the folder has some."""
        if not (folder.private / _FILE).is_file():
            owner, aggregator, auditor, *rest = (to_hex(secrets.token_bytes(32)) for _ in range(3 + nodes))
            folder.write(
                folder.private / _FILE, cls(owner=owner, aggregator=aggregator, auditor=auditor, nodes=rest).encode()
            )


def node_key(folder: RunDirectory | None, ledger: Ledger, index: int | None) -> LocalAccount:
    """A node's key, with gas money. A run's nodes have none until they must send a transaction themselves."""
    key = own_key(folder, index)
    ledger.federation.connection.fund(role_key(folder, "owner"), key.address)
    return key


def own_key(folder: RunDirectory | None, index: int | None) -> LocalAccount:
    """A node's key, for signing only."""
    keys = _held(folder).nodes
    if index is None or index >= len(keys):
        raise BadInput(f"say which node with --node, from 0 to {len(keys) - 1}")
    return account(keys[index])


def role_key(folder: RunDirectory | None, role: Literal["owner", "aggregator", "auditor"]) -> LocalAccount:
    """The key of a run's owner, aggregator or auditor."""
    return account(getattr(_held(folder), role))


def _held(folder: RunDirectory | None) -> Keyring:
    if folder is None:
        raise BadInput("a chain's URL needs your keystore too; give --key")
    return Keyring.of(folder)
