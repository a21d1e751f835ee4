"""A round of the most nodes allowed, within the limits that real chains set on one transaction."""

from fedledger.config.schema import MAX_NODES_PER_ROUND
from fedledger.contracts.abi_types import Outcome
from fedledger.protocol.document import NO_HASH, sha256
from fedledger.protocol.round_record import MAX_EVIDENCE, Entry, Evidence, Kernel, UpdateStatus
from fedledger.protocol.round_record import EvidenceKind as Kind

from support.chain import AGGREGATOR, OWNER, Consortium, anvil, key

GETH_MAX_BYTES = 128 * 1024
EIP_7825_MAX_GAS = 2**24


def test_a_round_of_a_thousand_relayed_nodes_is_finalised_in_transactions_that_any_chain_takes():
    nodes = [key(f"device {index}") for index in range(MAX_NODES_PER_ROUND)]
    with anvil() as network:
        consortium = Consortium(network, nodes=len(nodes), admitted=False)
        federation = consortium.federation
        federation.admit(OWNER, [node.address for node in nodes], staked=True)
        federation.open_round(AGGREGATOR, 1, 0, [NO_HASH] * 3, list(range(len(nodes))))
        entries = [
            Entry(
                node=index,
                part=UpdateStatus.INCLUDED,
                weight=1000 + index,
                clip=2**15 + index,
                root=sha256(bytes(index)),
            )
            for index in range(len(nodes))
        ]
        signatures = {
            entry.node: federation.domain.commitment(1, bytes.fromhex(entry.root[2:])).sign(nodes[entry.node])
            for entry in entries
        }
        hashes = dict.fromkeys(("aggregate_root", "model_hash", "record_hash", "evidence_root"), NO_HASH)
        outcome = Outcome(round=1, kernel=Kernel.WEIGHTED_SUM, parameter=0, epsilon=0, **hashes)
        evidence = [Evidence(test=Kind.EFFORT, node=node, score=0) for node in range(MAX_EVIDENCE)]
        federation.finalise(AGGREGATOR, outcome, entries, signatures, evidence)

        (round,) = consortium.ledger.line
        assert round.entries == entries
        assert round.evidence == evidence
        assert consortium.read("digests", 1) == consortium.ledger.data(round).digest
        for transaction, block in round.transactions.items():
            assert len(network.connection.transaction(transaction, block)["input"]) // 2 < GETH_MAX_BYTES - 1024
            assert int(network.connection.receipt(transaction, block)["gasUsed"], 16) < EIP_7825_MAX_GAS
