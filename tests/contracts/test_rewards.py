"""Who is paid what, and that every wei can leave the contract."""

import pytest

from fedledger.contracts import payouts
from fedledger.contracts.abi_types import Ballot, SealedEvidence, wei
from fedledger.contracts.federation import Reverted
from fedledger.contracts.membership import undo_void_rounds
from fedledger.protocol.document import NO_HASH
from fedledger.protocol.round_record import Abstentions, Evidence, Kernel, UpdateStatus
from fedledger.protocol.round_record import EvidenceKind as Kind

from support.chain import (
    AGGREGATOR,
    AUDITORS,
    BOND,
    DEPOSIT,
    NODES,
    OWNER,
    PUPPETS,
    STAKE,
    STRANGER,
    SUCCESSOR,
    WAIT,
    WINDOW,
    Consortium,
)

FUNDING = wei(1)
IDLE = Evidence(test=Kind.EFFORT, node=1, score=0)


def approve(consortium):
    for auditor in AUDITORS:
        consortium.send(auditor, "approve", consortium.ledger.tip)


def rewards(consortium, nodes=range(4)):
    """Each node withdraws. Returns all that each has been paid in rewards."""
    for node in nodes:
        payouts.withdraw(consortium.ledger, NODES[node])
    return [consortium.ledger.nodes[node].withdrawn_reward for node in nodes]


def test_a_void_round_earns_no_points_and_no_reputation(consortium):
    consortium.round()
    before = consortium.federation.members(0, 4)
    for _ in range(2):
        consortium.round(parts={1: UpdateStatus.EXCLUDED})
    for auditor in AUDITORS[:2]:
        consortium.send(auditor, "reportUnavailable", 2)
    with pytest.raises(Reverted, match="VoidScoresRemain"):
        consortium.federation.open_round(AGGREGATOR, 4, 0, [NO_HASH] * 3, [0])
    undo_void_rounds(consortium.ledger, STRANGER)
    after = consortium.federation.members(0, 4)
    assert [(member.reputation, member.points) for member in after] == [
        (member.reputation, member.points) for member in before
    ]
    assert consortium.read("totalPoints") == sum(member.points for member in before)


def test_an_aggregator_that_favours_its_own_node_and_challenges_itself_loses_money(consortium):
    (first,) = consortium.round(selected=[0], parts={0: UpdateStatus.MISSING})
    for _ in range(5):
        consortium.round(selected=[0])
    consortium.show_receipt(first)
    consortium.wait(WAIT)
    prize = payouts.collect(consortium.ledger, STRANGER) - DEPOSIT
    assert rewards(consortium) == [BOND // 2 // 4] * 4
    assert prize + consortium.ledger.nodes[0].withdrawn_reward < BOND


def test_the_accused_aggregator_wins_no_prize(consortium):
    submissions = consortium.round(parts={3: UpdateStatus.MISSING})
    consortium.show_receipt(submissions[3], challenger=AGGREGATOR)
    assert consortium.read("credit", AGGREGATOR.address) == DEPOSIT


def test_an_extension_under_new_officials_takes_nothing_that_was_earned_before(network):
    consortium = Consortium(network, rounds=1)
    consortium.round()
    consortium.extend(8, funding=7)
    consortium.seat(PUPPETS)
    consortium.replace_aggregator(SUCCESSOR)
    for _ in range(8):
        consortium.round(selected=[0])
    consortium.wait(WAIT)
    assert rewards(consortium) == [FUNDING // 4 + 7, *[FUNDING // 4] * 3]


def test_new_officials_can_neither_dilute_nor_hold_up_what_was_earned_before_them(network):
    consortium = Consortium(network, rounds=4)
    for _ in range(3):
        consortium.round()
    approve(consortium)
    for node in (1, 2, 3):
        consortium.send(NODES[node], "resign")
    consortium.seat(PUPPETS)
    consortium.replace_aggregator(SUCCESSOR, accepting=NODES[:1])
    consortium.wait(WINDOW)
    consortium.open()
    assert rewards(consortium, [1, 2, 3]) == [FUNDING * 3 // 16] * 3


def test_skipped_rounds_earn_nothing_and_put_off_no_reward(consortium):
    consortium.round()
    consortium.wait(WAIT - 60)
    consortium.kernel = Kernel.SKIPPED
    number, submissions = consortium.open([0])
    with pytest.raises(Reverted, match="SkippedRoundUsesUpdates"):
        consortium.finalise(number, submissions)
    consortium.finalise(number, submissions, parts={0: UpdateStatus.UNUSED})
    consortium.wait(60)
    assert rewards(consortium, [1]) == [FUNDING // 4]


def test_no_round_is_trained_for_funding_that_the_owner_has_taken_back(consortium):
    consortium.wait(WAIT)
    assert payouts.collect(consortium.ledger, OWNER) == FUNDING
    assert consortium.ledger.finished


def test_an_extension_does_not_put_off_the_rewards_of_earlier_rounds(network):
    consortium = Consortium(network, rounds=1)
    consortium.round()
    approve(consortium)
    consortium.extend(8)
    consortium.wait(WINDOW)
    consortium.round()
    consortium.send(NODES[0], "withdraw")
    assert consortium.ledger.nodes[0].withdrawn_reward == FUNDING // 4


def test_an_open_case_holds_up_no_reward_and_a_later_forfeit_is_shared_too(network):
    consortium = Consortium(network, rounds=4)
    for _ in range(4):
        consortium.round(IDLE)
    approve(consortium)
    consortium.wait(WINDOW)
    assert rewards(consortium, [0, 2]) == [FUNDING // 4] * 2
    for auditor in AUDITORS[:2]:
        consortium.federation.vote(auditor, 1, 4, Ballot.FORFEIT)
    consortium.wait(WINDOW)
    assert rewards(consortium, [0, 2, 3]) == pytest.approx([(FUNDING + STAKE) // 3] * 3, abs=2)
    payouts.collect(consortium.ledger, AGGREGATOR)
    assert consortium.balance(consortium.federation.address) == 0


def test_funding_that_nobody_earned_goes_back_to_the_owner(consortium):
    consortium.round(parts=dict.fromkeys(range(4), UpdateStatus.ABSTAINED))
    assert payouts.collect(consortium.ledger, OWNER) == 0
    consortium.wait(WAIT)
    assert rewards(consortium) == [0] * 4
    assert payouts.collect(consortium.ledger, OWNER) == FUNDING


def test_no_money_is_taken_for_an_extension_that_no_node_could_train(network):
    consortium = Consortium(network, rounds=1)
    consortium.round()
    for node in range(4):
        consortium.send(NODES[node], "resign")
    with pytest.raises(Reverted, match="NoActiveNode"):
        consortium.send(OWNER, "extend", 1, value=FUNDING)


def test_a_bond_comes_back_from_a_round_that_was_left_open(consortium):
    number, submissions = consortium.open()
    consortium.wait(WAIT)
    assert payouts.collect(consortium.ledger, AGGREGATOR) == BOND
    with pytest.raises(Reverted, match="NotBonded"):
        consortium.finalise(number, submissions)


@pytest.mark.parametrize("penalties", [True, False])
def test_private_abstentions_are_opened_once_after_the_run_and_only_with_penalties_on(network, penalties):
    private = Consortium(network, rounds=2, privacy={"mode": "central", "epsilon": 8.0, "penalties": penalties})
    counts = [Abstentions(node=0, abstained=2, turns=2), Abstentions(node=1, abstained=1, turns=2)]
    sealed = SealedEvidence(2, NO_HASH, [], counts)
    openings = [sealed.abstentions_opening(place) for place in range(2)]
    private.round(evidence_root=sealed.root)
    with pytest.raises(Reverted, match="WrongPhase"):
        private.send(AGGREGATOR, "withholdPay", openings)
    private.round(evidence_root=sealed.root)
    full = private.federation.members(0, 1)[0].points
    if penalties:
        private.send(AUDITORS[0], "withholdPay", openings)
    with pytest.raises(Reverted, match="NothingToWithhold"):
        private.send(AGGREGATOR, "withholdPay", openings)
    points = [member.points for member in private.federation.members(0, 4)]
    assert points == ([0, full // 2, full, full] if penalties else [full] * 4)
    assert [node.status for node in private.ledger.nodes] == ["active"] * 4
