"""A node's side of pairwise masking. It trusts nothing that the aggregator relays."""

import logging
import secrets
from functools import cached_property
from typing import TYPE_CHECKING

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from eth_account.signers.local import LocalAccount

from fedledger.crypto.seeds import derive
from fedledger.errors import Malformed
from fedledger.protocol.document import from_hex, sha256, to_hex
from fedledger.protocol.layout import Array
from fedledger.secure_aggregation import masks
from fedledger.secure_aggregation.graph import SecAggGraph, TooFewNodes
from fedledger.secure_aggregation.masks import (
    SECRET_SIZE,
    EncryptedShares,
    KeyList,
    PublicKeys,
    ShareDelivery,
    SurvivorList,
    SurvivorSignatures,
    UnmaskShares,
)
from fedledger.secure_aggregation.stages import Party, SecAggStage

if TYPE_CHECKING:
    from fedledger.storage.write_ahead_log import WriteAheadLog

log = logging.getLogger(__name__)

# Each key seals one message.
_NONCE = bytes(12)


def survivors_statement(group: KeyList, survivors: list[int]) -> bytes:
    """Returns what a node signs to confirm a list of survivors."""
    return group.digest + b"".join(node.to_bytes(4) for node in sorted(survivors))


class SecAggClient(Party):
    """One node in one round of secure aggregation by masking."""

    opening_stage = SecAggStage.UNMASK

    def __init__(self, graph: SecAggGraph, write_ahead_log: "WriteAheadLog", key: LocalAccount, node: int) -> None:
        stages = {
            SecAggStage.ADVERTISE: self._advertise,
            SecAggStage.SHARE: self._share,
            SecAggStage.RECEIVE: self._receive,
            SecAggStage.CONFIRM: self._confirm,
            SecAggStage.UNMASK: self._unmask,
        }
        super().__init__(graph, write_ahead_log, key, stages)
        self._node = node

    def hide(self, values: Array) -> bytes:
        """Masks an update that is on the round's grid."""
        group, words = self._group(), values.astype("<u4")
        masks.add_mask(words, self._secret("seed"))
        others = self.graph.neighbours(self._node) & group.adverts.keys() - {self._node}
        masks.add_pair_masks(words, self._node, self._secret("mask"), group.of(others))
        return group.digest + words.tobytes()

    def _advertise(self, _: bytes) -> bytes:
        mask_key, cipher_key = (masks.public_key(self._secret(name)) for name in ("mask", "cipher"))
        advert = PublicKeys(mask_key=mask_key, cipher_key=cipher_key, seed_hash=sha256(self._secret("seed")))
        signature = self.graph.statement("advert", advert.content).sign(self.key)
        return advert.model_copy(update={"signature": to_hex(signature)}).encode()

    def _share(self, request: bytes) -> bytes:
        key_list = KeyList.decode(request)
        key_list.check(self.graph)
        if self._node not in key_list.adverts:
            raise Malformed("the list of keys leaves this node out")
        seeds, keys = (masks.split(self._secret(name), self.graph, self._node) for name in ("seed", "mask"))
        shares = {}
        for other in seeds.keys() & key_list.adverts.keys():
            sealed = self._cipher(key_list, self._node, other).encrypt(_NONCE, seeds[other] + keys[other], None)
            shares[other] = to_hex(sealed + masks.share_hash(seeds[other]) + masks.share_hash(keys[other]))
        return EncryptedShares(shares=shares).encode()

    def _receive(self, request: bytes) -> bytes:
        delivery, key_list = ShareDelivery.decode(request), KeyList.decode(self.asked(SecAggStage.SHARE))
        self._require_among(delivery.nodes, key_list)
        return b""

    def _confirm(self, request: bytes) -> bytes:
        survivors, group = SurvivorList.decode(request).nodes, self._group()
        self._require_among(survivors, group)
        return self.graph.statement("survivors", survivors_statement(group, survivors)).sign(self.key)

    def _unmask(self, request: bytes) -> bytes:
        """For each neighbour it gives up a share of one secret, and only if a quorum was shown the same survivors.

        Its own seed goes whole. Its neighbours now give that up in any case, and joining their shares is slow.
        """
        survivors, group = SurvivorList.decode(self.asked(SecAggStage.CONFIRM)).nodes, self._group()
        statement, signatures = survivors_statement(group, survivors), SurvivorSignatures.decode(request).signatures
        agreeing = [
            node
            for node in signatures.keys() & survivors
            if self.graph.signed(node, "survivors", statement, from_hex(signatures[node]))
        ]
        if len(agreeing) < self.graph.quorum:
            raise TooFewNodes(
                f"only {len(agreeing)} nodes confirmed these survivors, and {self.graph.quorum} are needed"
            )
        released, sealed = {}, ShareDelivery.decode(self.asked(SecAggStage.RECEIVE)).shares
        for other in sealed.keys() & group.adverts.keys():
            try:
                both = self._cipher(group, other, self._node).decrypt(_NONCE, from_hex(sealed[other]), None)
            except InvalidTag:
                log.warning("round %d: the shares that node %d sent cannot be decrypted", self.graph.round, other)
                continue
            released[other] = to_hex(both[:SECRET_SIZE] if other in survivors else both[SECRET_SIZE:])
        return UnmaskShares(shares=released | {self._node: to_hex(self._secret("seed"))}).encode()

    def _require_among(self, nodes: list[int], key_list: KeyList) -> None:
        self.graph.require_enough(nodes)
        if self._node not in nodes or not key_list.adverts.keys() >= set(nodes):
            raise Malformed("the list leaves this node out, or holds one that has no masks")
        if len(self.graph.neighbours(self._node).intersection(nodes)) < self.graph.threshold:
            raise TooFewNodes("too few of this node's neighbours are left")

    def _group(self) -> KeyList:
        """The nodes that shared their secrets, and so mask with each other."""
        key_list = KeyList.decode(self.asked(SecAggStage.SHARE))
        return key_list.of(ShareDelivery.decode(self.asked(SecAggStage.RECEIVE)).nodes)

    def _cipher(self, key_list: KeyList, sender: int, receiver: int) -> ChaCha20Poly1305:
        other = key_list.adverts[receiver if sender == self._node else sender]
        return ChaCha20Poly1305(masks.agreed(self._cipher_key, other.cipher_key, f"{sender} to {receiver}"))

    @cached_property
    def _cipher_key(self) -> X25519PrivateKey:
        return masks.private_key(self._secret("cipher"))

    def _secret(self, name: str) -> bytes:
        return derive(
            self.write_ahead_log.once(self.graph.round, "secret", lambda: secrets.token_bytes(SECRET_SIZE)), name
        )
