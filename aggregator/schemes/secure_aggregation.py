"""The aggregator's side of secure aggregation, by pairwise masking or by homomorphic encryption."""

from collections.abc import Iterable

from fedledger.aggregator.schemes.hidden_sum import HiddenSumScheme
from fedledger.crypto.eip712 import SIGNATURE_SIZE
from fedledger.errors import Malformed
from fedledger.protocol.channel import DECRYPTOR_ID, RecordedChannel
from fedledger.protocol.document import to_hex
from fedledger.protocol.layout import Weights
from fedledger.protocol.model_file import pack
from fedledger.protocol.round_context import RoundContext
from fedledger.protocol.submission import HEADER_SIZE, Submission, hidden_updates
from fedledger.secure_aggregation import homomorphic, masking_server
from fedledger.secure_aggregation.aborts import Aborts
from fedledger.secure_aggregation.fixed_point import OpenedSum
from fedledger.secure_aggregation.masking_server import Transcript
from fedledger.secure_aggregation.signed_sum import SignedSum
from fedledger.secure_aggregation.stages import SecAggStage

_MASKED_BYTES_A_VALUE = 4
_ENCRYPTED_BYTES_A_VALUE = 22
_GROUP_DIGEST_SIZE = 32
# A node's response holds at most a pair of sealed shares for each other node.
_RESPONSE_BYTES_A_NODE = 512
_RESPONSE_OVERHEAD = 1024
_PUBLIC_KEY_BYTES = 2**20


class MaskingScheme(HiddenSumScheme):
    """Secure aggregation by pairwise masks that cancel in the sum (Bonawitz 2017, Bell 2020)."""

    def set_up(self, context: RoundContext, channel: RecordedChannel) -> None:
        """Relays the nodes' public keys and secret shares."""
        masking_server.set_up(context.graph, channel.exchange)

    def transcript(
        self, context: RoundContext, submissions: dict[int, Submission], channel: RecordedChannel
    ) -> Weights:
        """Gathers the survivors' seeds and the dropouts' mask keys."""
        setup = masking_server.set_up(context.graph, channel.exchange)
        hidden, size = hidden_updates(submissions), self.agreement.layout.size
        return masking_server.recover(context.graph, setup, hidden, size, channel.exchange).findings

    def open(self, context: RoundContext, hidden: dict[int, bytes], transcript: Weights) -> OpenedSum:
        """Adds the masked updates, and takes the remaining masks off."""
        nodes, sums = Transcript.within(transcript).unmask(context.graph, hidden, self.agreement.layout.size)
        return context.encoder.total(nodes, sums)

    def abort(self, context: RoundContext, channel: RecordedChannel) -> Weights:
        """Has the nodes sign that they gave up no share."""
        return _signed_aborts(context.members, channel)

    def stayed_closed(self, context: RoundContext, transcript: Weights) -> bool:
        """Whether so many nodes signed that the rest could not have unmasked the sum."""
        return Aborts.within(transcript).rule_out_unmasking(context.graph)

    def typical_submission(self) -> int:
        """One 32-bit word for each value."""
        return _MASKED_BYTES_A_VALUE * self.agreement.layout.size

    def largest_submission(self) -> int:
        """Every masked update has this size."""
        return HEADER_SIZE + _GROUP_DIGEST_SIZE + self.typical_submission()

    def largest_response(self, party: int) -> int:
        """Room for a node's shares."""
        return _RESPONSE_BYTES_A_NODE * self.agreement.terms.round_size + _RESPONSE_OVERHEAD


class HomomorphicScheme(HiddenSumScheme):
    """Secure aggregation by BFV encryption, under a key that the first auditor makes for each round."""

    def set_up(self, context: RoundContext, channel: RecordedChannel) -> None:
        """Hands the first auditor's signed public key to the nodes."""
        signed_key = _ask_decryptor(channel, SecAggStage.ADVERTISE, b"")
        channel.exchange(SecAggStage.RECEIVE, dict.fromkeys(context.members, signed_key))

    def transcript(
        self, context: RoundContext, submissions: dict[int, Submission], channel: RecordedChannel
    ) -> Weights:
        """Has the first auditor add the ciphertexts, decrypt the sum and sign it."""
        hidden = hidden_updates(submissions)
        context.graph.require_enough(hidden)
        request = pack({str(node): submissions[node].encode() for node in hidden})
        return SignedSum.decode(_ask_decryptor(channel, SecAggStage.DECRYPT, request)).findings

    def open(self, context: RoundContext, hidden: dict[int, bytes], transcript: Weights) -> OpenedSum:
        """Takes the sum that the first auditor signed."""
        signed = SignedSum.within(transcript)
        signed.check(context.graph, hidden, self.agreement.layout.size)
        return context.encoder.total(signed.nodes, signed.sums)

    def abort(self, context: RoundContext, channel: RecordedChannel) -> Weights:
        """Has the first auditor and the nodes sign that they did not help to open the sum."""
        return _signed_aborts([*context.members, DECRYPTOR_ID], channel)

    def stayed_closed(self, context: RoundContext, transcript: Weights) -> bool:
        """Whether the first auditor signed, or too few nodes can have encrypted."""
        return Aborts.within(transcript).rule_out_decryption(context.graph, context.auditor)

    def require_ready(self) -> None:
        """Needs TenSEAL."""
        homomorphic.library()

    def typical_submission(self) -> int:
        """The ciphertexts as TenSEAL compresses them."""
        return _ENCRYPTED_BYTES_A_VALUE * self.agreement.layout.size

    def largest_submission(self) -> int:
        """The ciphertexts with no compression."""
        return HEADER_SIZE + homomorphic.largest(self.agreement.layout.size)

    def largest_response(self, party: int) -> int:
        """Room for the first auditor's key or sum, or for a node's signature."""
        own = _PUBLIC_KEY_BYTES + 4 * self.agreement.layout.size if party == DECRYPTOR_ID else _RESPONSE_OVERHEAD
        return _RESPONSE_BYTES_A_NODE * self.agreement.terms.round_size + own


def _signed_aborts(parties: Iterable[int], channel: RecordedChannel) -> Weights:
    responses = channel.exchange(SecAggStage.ABORT, dict.fromkeys(parties, b""))
    signatures = {party: to_hex(response) for party, response in responses.items() if len(response) == SIGNATURE_SIZE}
    return Aborts(signatures=signatures).findings


def _ask_decryptor(channel: RecordedChannel, stage: SecAggStage, request: bytes) -> bytes:
    response = channel.exchange(stage, {DECRYPTOR_ID: request}).get(DECRYPTOR_ID)
    if response is None:
        raise Malformed(
            "the first auditor, who holds the key, refused or gave no reply; it must run `fedledger audit watch`"
        )
    return response
