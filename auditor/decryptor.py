"""The first auditor's part in homomorphic aggregation: it makes a key for each round, and opens one sum with it."""

import logging
from pathlib import Path

from eth_account.signers.local import LocalAccount

from fedledger.contracts.verified_store import VerifiedStore
from fedledger.crypto.eip712 import SIGNATURE_SIZE
from fedledger.errors import BadInput, Malformed
from fedledger.protocol.channel import REFUSAL
from fedledger.protocol.layout import Array
from fedledger.protocol.model_file import unpack
from fedledger.protocol.submission import Slot, hidden_updates
from fedledger.secure_aggregation import homomorphic
from fedledger.secure_aggregation.graph import SecAggGraph
from fedledger.secure_aggregation.signed_sum import SignedSum
from fedledger.secure_aggregation.stages import Party, SecAggStage
from fedledger.storage.atomic import write_durably
from fedledger.storage.write_ahead_log import WriteAheadLog

log = logging.getLogger(__name__)

KEYS_FOLDER = "sum-keys"


class Decryptor(Party):
    """The party that holds one round's secret key, which it keeps under `folder` for later replays."""

    opening_stage = SecAggStage.DECRYPT

    def __init__(self, folder: Path, verified_store: VerifiedStore, key: LocalAccount, round: int) -> None:
        graph = verified_store.context(round).graph
        stages = {SecAggStage.ADVERTISE: self._advertise, SecAggStage.DECRYPT: self._decrypt}
        super().__init__(graph, WriteAheadLog(folder / f"{graph.domain.name}.stages"), key, stages)
        self._folder = folder
        self._verified_store = verified_store

    def _advertise(self, _: bytes) -> bytes:
        keys = homomorphic.new_key()
        public = unpack(keys)["public"]
        name = homomorphic.name_of(public)
        write_durably(key_file(self._folder, name), keys)
        return self.graph.statement("sum key", name).sign(self.key) + public

    def _decrypt(self, question: bytes) -> bytes:
        """Adds the signed ciphertexts itself, since the aggregator could pass one node's off as the sum."""
        graph, sent = self.graph, unpack(question)
        advertised = self.write_ahead_log.read(graph.round, SecAggStage.ADVERTISE)
        if advertised is None:
            raise Malformed("this auditor has made no key for the round")
        submissions = {
            node: self._verified_store.decode(Slot(graph.domain, graph.round, node), sent[str(node)])
            for node in graph.members
            if str(node) in sent
        }
        hidden, name = hidden_updates(submissions), homomorphic.name_of(advertised[SIGNATURE_SIZE:])
        size = self._verified_store.layout.size
        try:
            opened = open_sum(self._folder, name, self.key.address, graph, hidden, size)
            graph.require_enough(opened.nodes)
        except (Malformed, FileNotFoundError) as error:
            # This refusal is final. Each further try would tell whether one more crafted ciphertext passes.
            log.warning("round %d: not opening the sum: %s", graph.round, error)
            return REFUSAL
        return opened.signed(graph, hidden, self.key).encode()


def key_file(folder: Path, name: bytes) -> Path:
    """Where an auditor keeps the key pair of that name."""
    return folder / KEYS_FOLDER / f"{name.hex()}.sum-key"


def open_sum(
    folder: Path, name: bytes, holder: str, graph: SecAggGraph, hidden: dict[int, bytes], size: int
) -> SignedSum:
    """Opens a round's sum with the key of that name, and leaves it unsigned."""
    path = key_file(folder, name)
    keys = unpack(path.read_bytes())
    if "secret" not in keys or homomorphic.name_of(keys.get("public", b"")) != name:
        raise Malformed(f"{path} is not the key of that name")
    bindings = {node: Slot(graph.domain, graph.round, node).binding for node in hidden}
    nodes, sums = homomorphic.open_sum(keys["secret"], homomorphic.label_of(holder, name), hidden, bindings, size)
    return SignedSum(name, nodes, sums)


def reopen_protocol_1(
    folder: Path, graph: SecAggGraph, hidden: dict[int, bytes], size: int
) -> tuple[list[int], Array] | None:
    """Opens a sum of protocol 1, which nobody signed, again. Returns None if `folder` lacks its key."""
    for path in sorted(folder.glob("*.sum-key")):
        try:
            keys = unpack(path.read_bytes())
            name = homomorphic.name_of(keys["public"])
            if sum(payload.startswith(name) for payload in hidden.values()) < graph.quorum:
                continue
            nodes, sums = homomorphic.open_sum_of_protocol_1(keys["secret"], name, hidden, size)
        except (Malformed, KeyError, BadInput) as error:
            log.warning("cannot use %s: %s", path, error)
            continue
        graph.require_enough(nodes)
        return nodes, sums
    return None
