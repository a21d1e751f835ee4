"""Every party, honest or not, in any order. FEDLEDGER_RUNS sets a longer search."""

import os
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from fedledger.contracts.federation import Reverted
from fedledger.record import Evidence, Part
from fedledger.record import Test as Kind

from support.chain import (
    AGGREGATOR,
    AUDITORS,
    BOND,
    NODES,
    OWNER,
    PUPPETS,
    STAKE,
    STRANGER,
    SUCCESSOR,
    WAIT,
    WINDOW,
    Consortium,
    Hostile,
)

RUNS = int(os.environ.get("FEDLEDGER_RUNS", 4))
AGGREGATORS, JUDGES = (AGGREGATOR, SUCCESSOR), (*AUDITORS, *PUPPETS)
ANYONE = st.sampled_from([OWNER, STRANGER, *AGGREGATORS, AUDITORS[0], PUPPETS[0], NODES[0]])
# Nodes 0 to 2 have keys. Node 3 reverts when it is paid, and node 4 calls back.
KEYED, ANY_NODE = st.integers(0, 2), st.integers(0, 4)
SEEN = Counter()


class Parties(RuleBasedStateMachine):
    def __init__(self, network):
        super().__init__()
        self.consortium = consortium = Consortium(network, nodes=5, admitted=False, rounds=20)
        self.hostile = [Hostile(consortium.federation, reverts) for reverts in (True, False)]
        consortium.federation.admit(OWNER, [it.address for it in (*NODES[:3], *self.hostile)], staked=True)
        self.accepted = {node: {it.address for it in AUDITORS} for node in range(5)}
        self.answers, self.staked = [], [STAKE] * 5

    def attempt(self, action, *arguments, **options):
        with suppress(Reverted):
            action(*arguments, **options)
            return True
        return False

    def as_node(self, node, function, *arguments, value=0):
        if node < 3:
            return self.attempt(self.consortium.send, NODES[node], function, *arguments, value=value)
        return self.attempt(self.hostile[node - 3].send, function, *arguments, value=value)

    def auditors(self, count):
        return [it for it in JUDGES if it.address in self.consortium.trail.auditors][:count]

    @rule(
        times=st.integers(1, 4),
        accused=KEYED,
        test=st.sampled_from([Kind.EFFORT, Kind.TRIGGER]),
        part=st.sampled_from(Part),
    )
    def rounds(self, times, accused, test, part):
        consortium = self.consortium
        self.attempt(consortium.send, consortium.aggregator, "postBond", value=BOND)
        for _ in range(times * (not consortium.trail.finished and not consortium.trail.open_round)):
            present = consortium.trail.nodes[accused].status == "active"
            evidence = [Evidence(test=test, node=accused, score=5000)] * present
            with suppress(Reverted):
                self.answers += [(it, consortium.aggregator) for it in consortium.round(*evidence, parts={0: part})]

    @precondition(lambda self: self.answers)
    @rule(data=st.data())
    def show_a_receipt(self, data):
        answer, signer = data.draw(st.sampled_from(self.answers))
        round = self.consortium.trail.rounds[answer.slot.round - 1]
        stood = not round.void
        self.attempt(self.consortium.show_receipt, answer, signer)
        self.consortium.trail.refresh()
        assert not (stood and round.void) or answer.slot.node in round.nodes(Part.MISSING)

    @precondition(lambda self: self.answers)
    @rule(data=st.data())
    def replay_a_signature(self, data):
        consortium, (answer, _) = self.consortium, data.draw(st.sampled_from(self.answers))
        with suppress(Reverted):
            number, _ = consortium.open([])
            with pytest.raises(Reverted, match="EntriesDiffer"):
                consortium.finalise(number, [answer])
            consortium.finalise(number, [])

    @rule(count=st.integers(1, 3), ballot=st.sampled_from([2, 1, 0]))
    def vote(self, count, ballot):
        for node in self.consortium.trail.nodes:
            for auditor in self.auditors(count * bool(node.penalties)):
                self.attempt(self.consortium.send, auditor, "vote", node.index, node.penalties[-1].round, ballot)

    @rule(
        count=st.integers(1, 3),
        function=st.sampled_from(["approve", "impeach", "charge"]),
        back=st.integers(0, 3),
        node=KEYED,
    )
    def audit(self, count, function, back, node):
        round = max(0, len(self.consortium.trail.rounds) - back)
        for auditor in self.auditors(count):
            self.attempt(
                self.consortium.send,
                auditor,
                function,
                *((node, round, bytes(32)) if function == "charge" else (round,)),
            )

    @rule(seconds=st.sampled_from([0, WINDOW, WAIT]))
    def conclude_cases_after(self, seconds):
        self.consortium.wait(seconds)
        for node in self.consortium.trail.nodes:
            if node.penalties:
                auditors, banned = set(self.consortium.trail.auditors), node.status == "banned"
                self.attempt(self.consortium.send, STRANGER, "conclude", node.index)
                self.consortium.trail.refresh()
                if node.status == "banned" and not banned:
                    agreeing = {it for it, ballot in node.penalties[-1].ballots.items() if ballot != "reject"}
                    assert 2 * len(agreeing & self.accepted[node.index]) > len(auditors)

    @rule(node=ANY_NODE, function=st.sampled_from(["withdraw", "resign", "join", "appeal", "acceptAuditors"]))
    def act_as_node(self, node, function):
        due = STAKE * (function == "join" and self.consortium.trail.nodes[node].place != "staked")
        if self.as_node(node, function, *["why"] * (function == "appeal"), value=due) and function in (
            "join",
            "acceptAuditors",
        ):
            self.staked[node] += due
            self.accepted[node] |= set(self.consortium.trail.auditors)

    @rule(account=st.sampled_from([*AGGREGATORS, STRANGER]))
    def collect(self, account):
        self.attempt(self.consortium.send, account, "reclaimBond")
        self.attempt(self.consortium.send, account, "collect")

    @rule(
        caller=st.just(OWNER) | ANYONE,
        seat=st.integers(0, 2),
        what=st.sampled_from(["readmit", "seat", "replace", "extend"]),
    )
    def govern(self, caller, seat, what):
        consortium, successor = self.consortium, AGGREGATORS[self.consortium.aggregator is AGGREGATOR]
        call = {
            "readmit": ("readmit", seat),
            "extend": ("extend", 3),
            "seat": ("seatAuditor", seat, PUPPETS[seat].address),
            "replace": ("replaceAggregator", successor.address),
        }
        if self.attempt(consortium.send, caller, *call[what]):
            assert caller is OWNER
            consortium.aggregator = successor if what == "replace" else consortium.aggregator

    @rule(
        caller=ANYONE,
        call=st.sampled_from([("finish",), ("impeach", 1), ("vote", 0, 1, 2), ("approve", 1), ("withdraw",)]),
    )
    def overreach(self, caller, call):
        trail = self.consortium.trail
        entitled = {"finish": [trail.aggregator], "withdraw": trail.node_at}.get(call[0], trail.auditors)
        assert caller.address in entitled or not self.attempt(self.consortium.send, caller, *call)

    @invariant()
    def the_books_balance(self):
        consortium, trail = self.consortium, self.consortium.trail
        held = sum(STAKE for node in trail.nodes if node.place in ("staked", "escrow"))
        held += sum(BOND for place in trail.bonds.values() if place == "staked")
        held += sum(consortium.read("credit", it.address) for it in (*AGGREGATORS, STRANGER))
        assert consortium.balance(consortium.federation.address) == held + consortium.read("pool")
        assert sum(member.points for member in consortium.federation.members(0, 5)) == consortium.read("totalPoints")
        assert "0x" + consortium.read("modelHash").hex() == trail.model_hash(trail.tip)
        assert consortium.balance(self.hostile[1].address) == trail.nodes[4].withdrawn_stake
        for node in trail.nodes:
            forfeits = [it for it in node.penalties if it.stage == "forfeited"]
            assert len(forfeits) == (node.place == "pool") == (node.status == "banned")
            assert node.withdrawn_stake == self.staked[node.index] - STAKE * (node.place != "outside")
            assert not any(trail.rounds[it.round - 1].void for it in forfeits)
        SEEN["steps"] += 1

    def teardown(self):
        trail = self.consortium.trail
        SEEN.update(str(it.stage) for node in trail.nodes for it in node.penalties)
        SEEN.update(
            overturns=sum(bool(it.overturned_by) for it in trail.rounds),
            withdrawals=sum(it.place == "outside" for it in trail.nodes),
        )


def test_money_is_conserved_and_no_role_exceeds_its_rights(network):
    SEEN.clear()
    run_state_machine_as_test(lambda: Parties(network), settings=settings(max_examples=RUNS, stateful_step_count=50))
    print(dict(SEEN))
    assert SEEN["steps"] > RUNS
