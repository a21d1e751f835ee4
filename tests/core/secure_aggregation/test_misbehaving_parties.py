"""Whole runs with hidden updates, in which the aggregator, the key's holder or a node misbehaves in round 2."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from fedledger.aggregator.schemes.hidden_sum import HiddenSumScheme
from fedledger.aggregator.schemes.secure_aggregation import HomomorphicScheme
from fedledger.auditor import VerificationFailed, verify
from fedledger.auditor.decryptor import Decryptor
from fedledger.auditor.locator import FederationLocator
from fedledger.node.secure_aggregation import Encryptor
from fedledger.protocol.channel import DECRYPTOR_ID, REFUSAL
from fedledger.protocol.model_file import pack, unpack
from fedledger.protocol.submission import hidden_updates
from fedledger.secure_aggregation import homomorphic
from fedledger.secure_aggregation.masks import UnmaskShares
from fedledger.secure_aggregation.signed_sum import SignedSum
from fedledger.secure_aggregation.stages import SecAggStage
from fedledger.simulation.in_process_channel import InProcessChannel

from support.ciphertexts import key_revealing
from support.projects import LINEAR, project, run_here

EVERYONE = [0, 1, 2, 3]
MODES = ["masking", "homomorphic"]


def run(folder, hiding, settings="nodes = 4"):
    return run_here(project(folder, f'{settings}\nrounds = 2\n[aggregation]\nhiding = "{hiding}"', LINEAR))


def included(finished):
    return [row["included"] for row in finished.rounds]


def bond_stands(folder):
    ledger = FederationLocator.named(folder).ledger()
    return ledger.bonded and not any(round.void or round.impeached_by for round in ledger.rounds)


def rewrite_replies(monkeypatch, rewrite):
    """`rewrite(stage, questions, ask)` gives the replies that the aggregator gets in round 2."""
    honest = InProcessChannel.ask

    def ask(channel, round, stage, questions):
        if round != 2:
            return honest(channel, round, stage, questions)
        return rewrite(stage, questions, lambda asked, stage=stage: honest(channel, round, stage, asked))

    monkeypatch.setattr(InProcessChannel, "ask", ask)


def go_silent(monkeypatch, parties, first_stage):
    gone = set()

    def rewrite(stage, questions, ask):
        if stage is first_stage:
            gone.update(parties)
        return ask({party: question for party, question in questions.items() if party not in gone})

    rewrite_replies(monkeypatch, rewrite)


@pytest.mark.parametrize(("hiding", "spared"), [("masking", []), ("masking", [0]), ("homomorphic", [])])
def test_a_sum_that_was_opened_and_then_skipped_never_verifies(tmp_path, monkeypatch, hiding, spared):
    """The aggregator collects what evidence it can, and has kept `spared` from helping so that they will sign."""
    reveal, opened = HiddenSumScheme.collect, []

    def dislike(self, round, submissions, channel):
        total, findings = reveal(self, round, submissions, channel)
        if round.number != 2:
            return total, findings
        opened.append(total.nodes)
        return None, self.abort(round, channel)

    def rewrite(stage, questions, ask):
        return ask(
            {party: it for party, it in questions.items() if stage is not SecAggStage.UNMASK or party not in spared}
        )

    monkeypatch.setattr(HiddenSumScheme, "collect", dislike)
    rewrite_replies(monkeypatch, rewrite)
    finished = run(tmp_path, hiding)
    assert (opened, included(finished)) == ([EVERYONE], [EVERYONE, [], EVERYONE])
    assert not finished.verdict.verified
    assert "saw the sum of round 2" in finished.verdict.skipped["hidden-sum"]


@pytest.mark.parametrize(
    ("hiding", "parties", "stage"),
    [
        ("masking", [0, 1], SecAggStage.ADVERTISE),
        ("masking", [0, 1], SecAggStage.CONFIRM),
        ("homomorphic", [0, 1], SecAggStage.RECEIVE),
        ("homomorphic", [DECRYPTOR_ID], SecAggStage.ADVERTISE),
    ],
)
def test_a_round_that_dropouts_stopped_verifies(tmp_path, monkeypatch, hiding, parties, stage):
    go_silent(monkeypatch, parties, stage)
    finished = run(tmp_path, hiding)
    assert included(finished) == [EVERYONE, [], EVERYONE]
    assert finished.verdict.verified
    assert "hidden-sum" in finished.verdict.passed


@pytest.mark.parametrize(
    ("hiding", "parties", "stage"),
    [("masking", [0, 1], SecAggStage.UNMASK), ("homomorphic", [DECRYPTOR_ID], SecAggStage.DECRYPT)],
)
def test_dropouts_at_the_last_stage_leave_it_open_and_cost_nothing(tmp_path, monkeypatch, hiding, parties, stage):
    go_silent(monkeypatch, parties, stage)
    finished = run(tmp_path, hiding)
    assert list(finished.verdict.skipped) == ["hidden-sum"]
    assert bond_stands(finished.folder)


@pytest.mark.parametrize("hiding", MODES)
def test_no_sum_is_opened_for_a_round_without_the_agreed_quorum(tmp_path, monkeypatch, hiding):
    reveal, totals = HiddenSumScheme.collect, []

    def without_one(self, round, submissions, channel):
        totals.append(reveal(self, round, {node: submissions[node] for node in (0, 1, 2)}, channel)[0])
        raise KeyboardInterrupt

    monkeypatch.setattr(HiddenSumScheme, "collect", without_one)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, hiding, settings="nodes = 4\nquorum = 4")
    assert totals == [None]


def test_a_wrong_share_stops_no_sum(tmp_path, monkeypatch):
    """Node 5 drops out after it has dealt its shares, and node 0 gives garbage for them."""

    def rewrite(stage, questions, ask):
        replies = ask({node: it for node, it in questions.items() if (stage, node) != (SecAggStage.RECEIVE, 5)})
        if stage is SecAggStage.UNMASK:
            replies[0] = UnmaskShares(shares=dict.fromkeys(range(6), "0x" + "11" * 32)).encode()
        return replies

    rewrite_replies(monkeypatch, rewrite)
    finished = run(tmp_path, "masking", settings="nodes = 6")
    assert included(finished)[1] == [0, 1, 2, 3, 4]
    assert finished.verdict.verified


def test_each_round_has_its_own_key_and_one_sum(tmp_path, monkeypatch):
    replies = []

    def rewrite(stage, questions, ask):
        if stage is SecAggStage.DECRYPT:
            fewer = {node: submission for node, submission in unpack(questions[DECRYPTOR_ID]).items() if node != "0"}
            replies.extend([ask(questions), ask({DECRYPTOR_ID: pack(fewer)})])
        return ask(questions)

    rewrite_replies(monkeypatch, rewrite)
    finished = run(tmp_path, "homomorphic")
    assert len({path.read_bytes() for path in finished.folder.rglob("*.sum-key")}) == 2
    assert replies[0] == replies[1]

    config = tmp_path / "federation.toml"
    for path in finished.folder.rglob("*.sum-key"):
        path.write_bytes(b"damaged")
    assert list(verify(finished.folder, config=config).skipped) == ["hidden-sum"]
    shutil.rmtree(finished.folder / "private/sum-keys")
    assert list(verify(finished.folder, config=config).skipped) == ["hidden-sum"]


@pytest.fixture
def node_3_crafts(monkeypatch):
    """In round 2, node 3 sends a ciphertext that decrypts to the secret key."""
    hide, hidden = Encryptor.hide, []

    def craft(self, values):
        hidden.append(hide(self, values))
        if self.graph.round != 2 or not self.write_ahead_log._folder.name.startswith("3."):
            return hidden[-1]
        # The packed ciphertexts start with the length of their JSON header, in eight bytes.
        start = hidden[-1].index(b'{"0":') - 8
        public, tenseal = self.asked(SecAggStage.RECEIVE)[65:], homomorphic.library()
        size = tenseal.bfv_vector_from(tenseal.context_from(public), unpack(hidden[-1][start:])["0"]).size()
        return hidden[-1][:start] + pack({"0": key_revealing(public, size)})

    monkeypatch.setattr(Encryptor, "hide", craft)


def test_a_crafted_ciphertext_is_left_out_of_the_sum(tmp_path, node_3_crafts):
    finished = run(tmp_path, "homomorphic")
    assert included(finished) == [EVERYONE, [0, 1, 2]]
    assert finished.verdict.verified


def test_the_holder_tests_crafted_ciphertexts_only_once(tmp_path, monkeypatch, node_3_crafts):
    replies = []

    def rewrite(stage, questions, ask):
        if stage is SecAggStage.DECRYPT:
            fewer = {node: submission for node, submission in unpack(questions[DECRYPTOR_ID]).items() if node != "0"}
            replies.extend([ask({DECRYPTOR_ID: pack(fewer)})[DECRYPTOR_ID], ask(questions)[DECRYPTOR_ID]])
        return ask(questions)

    rewrite_replies(monkeypatch, rewrite)
    assert run(tmp_path, "homomorphic").verdict.verified
    assert replies == [REFUSAL, REFUSAL]


def test_a_holder_who_opens_a_wrong_sum_is_named_and_the_bond_stands(tmp_path, monkeypatch):
    decrypt = Decryptor._decrypt

    def off_by_one(self, question):
        with monkeypatch.context() as patched:
            if self.graph.round == 2:
                patched.setattr(homomorphic, "open_sum", lambda *_: (EVERYONE, wrong))
            return decrypt(self, question)

    wrong = np.full(10, 1000, "<i4")
    monkeypatch.setattr(Decryptor, "_decrypt", off_by_one)
    with pytest.raises(VerificationFailed) as raised:
        run(tmp_path, "homomorphic")
    ledger = FederationLocator.named(tmp_path / "run").ledger()
    assert ledger.bonded
    assert ledger.tip == 1
    assert f"auditor {ledger.auditors[0]} signed" in str(raised.value)


def test_an_aggregator_that_alters_the_signed_sum_loses_its_bond(tmp_path, monkeypatch):
    def altered(self, context, submissions, channel):
        transcript = self.transcript(context, submissions, channel)
        total = self.open(context, hidden_updates(submissions), transcript)
        signed = SignedSum.within(transcript)
        return total, replace(signed, sums=signed.sums + (context.number == 2)).findings

    monkeypatch.setattr(HomomorphicScheme, "collect", altered)
    with pytest.raises(VerificationFailed, match=r"round 2.*did not sign that sum"):
        run(tmp_path, "homomorphic")
    assert not bond_stands(tmp_path / "run")
