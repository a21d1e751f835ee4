from dataclasses import astuple, replace

import pytest

from fedledger.contracts.federation import Reverted
from fedledger.contracts.values import SealedEvidence, round_digest, signed_commitment
from fedledger.document import NO_HASH
from fedledger.record import Evidence
from fedledger.record import Test as Kind

from support.chain import AGGREGATOR, AUDITORS, LAYOUT, NODES, OWNER, STAKE, STRANGER, Consortium

PRIVATE = {"privacy": {"mode": "central", "epsilon": 8.0}}


def refused(error):
    return pytest.raises(Reverted, match=error)


def test_solidity_opens_each_chunk_of_an_update_and_no_forgery(consortium):
    answer = consortium.answer(3, 1)

    def opened(opening, offset=0, round=3, node=1):
        return consortium.read("openChunk", round, node, answer.root, astuple(opening), offset)

    for index in range(LAYOUT.chunks):
        for offset in (0, 4):
            expected = answer.update.values[LAYOUT.starts[index] + offset], answer.update.exponents[index]
            assert opened(answer.open(LAYOUT, index), offset) == expected
    true = answer.open(LAYOUT, 1)
    forged = [replace(true, index=0), replace(true, salt=bytes(16)), replace(true, payload=true.payload[::-1])]
    for attempt in [*({"opening": it} for it in forged), {"opening": true, "round": 4}, {"opening": true, "node": 2}]:
        with refused("NotInTree"):
            opened(**attempt)


def test_direct_and_relayed_commitments_make_one_round(consortium):
    number, selected = consortium.open()
    answers = [consortium.answer(number, node) for node in selected]
    consortium.send(NODES[2], "commit", number, answers[2].root)
    with refused("CannotCommit"):
        consortium.send(NODES[2], "commit", number, bytes(32))
    consortium.federation.seal(AGGREGATOR, number, answers)
    with refused("WrongPhase"):
        consortium.send(NODES[3], "commit", number, bytes(32))
    consortium.finalise(number, selected)
    round = consortium.trail.rounds[0]
    assert round.commitments == {node: answers[node].root for node in selected}
    assert consortium.read("digests", 1) == round_digest(NO_HASH, round.commitments, round.outcome, round.entries)


def test_a_round_closes_early_only_if_all_have_answered(consortium):
    number, _ = consortium.open()
    forged, replayed = consortium.answer(number, 1, signer=STRANGER), consortium.answer(number + 1, 2)
    batch = [consortium.answer(number, 0), forged, replayed, consortium.answer(number, 3)]
    with refused("StillWaiting"):
        consortium.federation.seal(AGGREGATOR, number, batch)
    consortium.wait(3600)
    consortium.federation.seal(AGGREGATOR, number, batch)
    assert list(consortium.trail.rounds[0].commitments) == [0, 3]


@pytest.mark.parametrize("nodes", [[0, 1], [0, 1, 1], [0, 1, 3], [1, 0, 2], [0, 1, 2, 3]])
def test_every_commitment_needs_exactly_one_entry(consortium, nodes):
    number, selected = consortium.open([0, 1, 2])
    consortium.federation.seal(AGGREGATOR, number, [consortium.answer(number, node) for node in selected])
    with refused("EntriesDifferFromCommitments"):
        consortium.finalise(number, nodes)


def test_no_role_does_anothers_work(consortium):
    calls = [
        (OWNER, "admit", [STRANGER.address], False),
        (OWNER, "addAuditor", STRANGER.address),
        (OWNER, "readmit", 0),
        (AGGREGATOR, "openRound", 1, 0, [bytes(32)] * 3, [0]),
        (AGGREGATOR, "seal", 1, []),
        (AGGREGATOR, "reveal", []),
        (AGGREGATOR, "announce", "https://localhost"),
        (AGGREGATOR, "finish"),
        (AUDITORS[0], "vote", 0, 1, 1),
        (NODES[0], "leave"),
        (NODES[0], "withdraw"),
    ]
    for entitled, *call in calls:
        for caller in {OWNER, AGGREGATOR, AUDITORS[0], NODES[0], STRANGER} - {entitled}:
            with refused("Only"):
                consortium.send(caller, *call)


def test_registration_is_closed_unless_agreed_and_an_account_has_one_role(chain):
    closed, opened = Consortium(chain, admitted=False), Consortium(chain, admitted=False, open_registration=True)
    with refused("RegistrationClosed"):
        closed.send(STRANGER, "join", value=STAKE)
    with refused("WrongAmount"):
        opened.send(STRANGER, "join", value=STAKE - 1)
    for taken in (AGGREGATOR, AUDITORS[1]):
        with refused("AlreadyHasRole"):
            opened.send(taken, "join", value=STAKE)
    opened.send(STRANGER, "join", value=STAKE)
    assert [(node.address, node.status) for node in opened.trail.nodes] == [(STRANGER.address, "active")]


def test_the_budget_never_falls_and_binds_each_node(chain):
    private = Consortium(chain, rounds=4, nodes_per_round=2, **PRIVATE)
    private.round(selected=[0, 1], epsilon=5_000_000)
    private.round(selected=[0, 2], epsilon=6_000_000)
    number, selected = private.open([1, 2])
    private.federation.seal(AGGREGATOR, number, [private.answer(number, node) for node in selected])
    for epsilon in (5_999_999, 8_000_001):
        with refused("BudgetSpent"):
            private.finalise(number, selected, epsilon=epsilon)
    private.finalise(number, selected, epsilon=6_000_000)
    with refused("BudgetSpent"):
        private.round(selected=[0, 3], epsilon=8_000_000)


def test_private_evidence_is_opened_only_to_penalise(chain):
    private, idle = Consortium(chain, **PRIVATE), Evidence(test=Kind.EFFORT, node=1, score=0)
    sealed = [SealedEvidence(round, NO_HASH, [idle]) for round in (1, 2, 3, 4)]
    for round in sealed:
        private.round(evidence_root=round.root)
    openings = [round.opening(0) for round in sealed]
    with refused("NoPenaltyFollows"):
        private.send(AGGREGATOR, "reveal", openings[:3] + openings[2:3])
    with refused("NotInTree"):
        private.send(
            AGGREGATOR, "reveal", [SealedEvidence(1, NO_HASH, [idle.model_copy(update={"node": 2})]).opening(0)]
        )
    private.send(AGGREGATOR, "reveal", openings)
    assert [node.status for node in private.trail.nodes] == ["active", "suspended", "active", "active"]
    with refused("EvidenceMustBeSealed"):
        private.round(idle.model_copy(update={"node": 2}))


def test_two_signed_commitments_for_one_round_are_a_protocol_offence(consortium):
    consortium.round()
    first, second, other = (signed_commitment(consortium.answer(round, 0)) for round in (1, 1, 2))
    for innocent in (first, other):
        with refused("NoConflict"):
            consortium.send(AGGREGATOR, "reportConflict", 1, first, innocent)
    consortium.send(AGGREGATOR, "reportConflict", 1, first, second)
    assert consortium.trail.nodes[0].penalties[0].offence == "protocol"


def test_a_round_of_20_costs_under_60000_gas_a_node_however_late(chain):
    silo, eth = Consortium(chain, nodes=20), chain.snapshot
    for _ in range(4):
        silo.round()
    gas = [sum(int(eth.receipt(it)["gasUsed"], 16) for it in round.transactions) for round in silo.trail.rounds]
    assert max(gas) / 20 < 60_000
    assert gas[3] == pytest.approx(gas[1], rel=0.002)
