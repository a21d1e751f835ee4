"""Pairwise masking between real parties."""

import time
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from eth_account import Account
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fedledger.aggregator.api.mailbox import Mailbox
from fedledger.crypto.eip712 import Domain
from fedledger.errors import Malformed
from fedledger.protocol.channel import REFUSAL
from fedledger.protocol.document import from_hex, sha256, to_hex
from fedledger.protocol.update import Update
from fedledger.secure_aggregation import masking_server
from fedledger.secure_aggregation.aborts import Aborts
from fedledger.secure_aggregation.fixed_point import FixedPointEncoder
from fedledger.secure_aggregation.graph import SecAggGraph, TooFewNodes, reach_and_threshold
from fedledger.secure_aggregation.masking_client import SecAggClient
from fedledger.secure_aggregation.masks import (
    KeyList,
    PublicKeys,
    SurvivorList,
    SurvivorSignatures,
    UnmaskShares,
    public_key,
)
from fedledger.secure_aggregation.stages import SecAggStage
from fedledger.storage.write_ahead_log import WriteAheadLog

from support.arrays import layout_of

SIZE = 300
STEPS = [
    SecAggStage.ADVERTISE,
    SecAggStage.SHARE,
    SecAggStage.RECEIVE,
    "upload",
    SecAggStage.CONFIRM,
    SecAggStage.UNMASK,
]


class Round:
    """`leaving` gives the step from which a node is silent. Each party is made anew for each step, as by a restart."""

    def __init__(self, folder, count, leaving=None):
        self.keys = [Account.from_key((node + 1).to_bytes(32)) for node in range(count)]
        self.graph = SecAggGraph(
            Domain(1, self.keys[0].address), 1, dict(enumerate(it.address for it in self.keys)), b"", count
        )
        self.values = np.random.default_rng(0).integers(-(2**31) // count + 1, 2**31 // count, (count, SIZE), np.int32)
        self._folder, self._leaving = folder, leaving or {}

    def masker(self, node):
        return SecAggClient(self.graph, WriteAheadLog(self._folder / str(node)), self.keys[node], node)

    def present(self, nodes, step):
        return [it for it in nodes if it not in self._leaving or STEPS.index(step) < STEPS.index(self._leaving[it])]

    def exchange(self, stage, questions):
        return {node: self.masker(node).respond(stage, questions[node]) for node in self.present(questions, stage)}

    def upload(self):
        self.setup = masking_server.set_up(self.graph, self.exchange)
        self.group = self.setup.group
        self.hidden = {it: self.masker(it).hide(self.values[it]) for it in self.present(self.group.adverts, "upload")}

    def total(self):
        self.upload()
        self.transcript = masking_server.recover(self.graph, self.setup, self.hidden, SIZE, self.exchange)
        return self.transcript.unmask(self.graph, self.hidden, SIZE)


@settings(max_examples=15)
@given(st.integers(3, 9), st.lists(st.sampled_from(STEPS), min_size=3, max_size=3), st.randoms())
def test_the_sum_is_exact_with_a_third_gone_at_any_stages(tmp_path_factory, count, steps, random):
    leaving = dict(zip(random.sample(range(count), count // 3), steps, strict=False))
    round = Round(tmp_path_factory.mktemp("round"), count, leaving)
    nodes, sums = round.total()
    assert nodes == round.present(range(count), "upload")
    assert (sums == round.values[nodes].sum(0, dtype=np.int64)).all()


@pytest.mark.parametrize("step", STEPS)
def test_it_aborts_below_the_threshold(tmp_path, step):
    with pytest.raises(TooFewNodes, match=r"only 3 .* 4 are needed"):
        Round(tmp_path, 6, dict.fromkeys(range(3), step)).total()


def test_a_large_round_masks_on_a_sparse_graph(tmp_path, monkeypatch):
    assert 2 * reach_and_threshold(1000)[0] < 200
    monkeypatch.setattr("fedledger.secure_aggregation.graph.reach_and_threshold", lambda _: (5, 4))
    round = Round(tmp_path, 24, {node: STEPS[node % 6] for node in range(8)})
    nodes, sums = round.total()
    assert len(round.graph.neighbours(0)) == 11
    assert (sums == round.values[nodes].sum(0, dtype=np.int64)).all()
    monkeypatch.setattr("fedledger.secure_aggregation.graph.reach_and_threshold", lambda _: (3, 2))
    ring = round.graph._ring
    with pytest.raises(TooFewNodes, match="share no mask"):
        round.graph.require_enough(ring[:9] + ring[12:21])


def test_an_upload_looks_random_and_a_forged_secret_is_noticed(tmp_path):
    round = Round(tmp_path, 3)
    round.values[:] = 0
    round.total()
    assert stats.kstest(np.frombuffer(round.hidden[0], "<u4") / 2**32, "uniform").pvalue > 1e-7
    forged = round.transcript.model_copy(update={"secrets": round.transcript.secrets | {1: to_hex(bytes(32))}})
    with pytest.raises(Malformed, match="node 1"):
        forged.unmask(round.graph, round.hidden, SIZE)


@pytest.mark.parametrize("seed", [bytes(32), b"\xff" * 32, b""])
def test_a_node_that_gives_a_wrong_seed_of_its_own_stops_no_sum(tmp_path, seed):
    round = Round(tmp_path, 6)
    honest = round.exchange

    def exchange(stage, questions):
        replies = honest(stage, questions)
        if stage is SecAggStage.UNMASK:
            replies[2] = UnmaskShares(shares=UnmaskShares.decode(replies[2]).shares | {2: to_hex(seed)}).encode()
        return replies

    round.exchange = exchange
    assert (round.total()[1] == round.values.sum(0)).all()


def test_an_aggregator_that_tells_two_stories_gets_no_share(tmp_path):
    round = Round(tmp_path, 6)
    round.upload()
    stories = [SurvivorList(nodes=list(range(first, 6))).encode() for first in (0, 1)]
    signed = round.exchange(SecAggStage.CONFIRM, {node: stories[node > 2] for node in range(6)})
    assert round.exchange(SecAggStage.CONFIRM, dict.fromkeys(range(6), stories[1])) == signed
    question = SurvivorSignatures(signatures={node: to_hex(it) for node, it in signed.items()}).encode()
    assert set(round.exchange(SecAggStage.UNMASK, dict.fromkeys(range(6), question)).values()) == {REFUSAL}


def test_an_aggregator_that_selects_few_nodes_gets_no_share(tmp_path):
    round = Round(tmp_path, 6)
    round.graph = replace(round.graph, members=dict(list(round.graph.members.items())[:3]))
    adverts = round.exchange(SecAggStage.ADVERTISE, dict.fromkeys(range(3), b""))
    roster = KeyList(adverts={node: PublicKeys.decode(it) for node, it in adverts.items()})
    assert round.masker(0).respond(SecAggStage.SHARE, roster.encode()) == REFUSAL


def test_a_node_refuses_keys_that_the_aggregator_made_up(tmp_path):
    round = Round(tmp_path / "first", 3)
    round.upload()
    adverts = round.group.adverts
    swapped = KeyList(adverts=adverts | {1: adverts[1].model_copy(update={"mask_key": adverts[2].mask_key})})
    assert Round(tmp_path / "second", 3).masker(0).respond(SecAggStage.SHARE, swapped.encode()) == REFUSAL


@given(st.integers(3, 1000), st.floats(1e-20, 1e10))
def test_the_public_scale_holds_a_last_change_finely_and_no_sum_overflows(count, peak):
    layout = layout_of(SIZE)
    name, change = layout.tensors[0].name, np.linspace(-peak, peak, SIZE, dtype=np.float32)
    grid = FixedPointEncoder.after(layout, {name: np.zeros_like(change)}, {name: change}, count)
    mean = grid.total(list(range(count)), count * grid.encode(Update.quantise(layout, change))).mean
    assert mean.floats() == pytest.approx(change, abs=peak / 1000)
    assert count * int(np.abs(grid.encode(Update.quantise(layout, change * 1e6))).max()) < 2**31


def test_a_value_beyond_the_scale_is_clipped_with_a_warning(caplog):
    layout = layout_of(SIZE)
    zeros = {layout.tensors[0].name: np.zeros(SIZE, np.float32)}
    grid, change = FixedPointEncoder.after(layout, zeros, zeros, 3), np.full(SIZE, -16.0)
    assert grid.total([0], grid.encode(Update.quantise(layout, change))).mean.floats() == pytest.approx(change, 1e-4)
    assert not caplog.records
    grid.encode(Update.quantise(layout, change * 3))
    assert f"{SIZE} values of an update lie beyond" in caplog.text


def test_two_stories_need_a_third_of_the_nodes_to_sign_both():
    for size in range(3, 129):
        graph = SecAggGraph(Domain(1, "0x"), 1, {}, b"", size)
        assert 3 * (2 * graph.quorum - size) >= size
        assert graph.threshold == graph.quorum


def test_the_transcript_opens_no_single_update(tmp_path):
    round = Round(tmp_path, 6, {5: "upload"})
    round.total()
    for node, secret in round.transcript.secrets.items():
        advert = round.group.adverts[node]
        is_seed, is_key = sha256(from_hex(secret)) == advert.seed_hash, public_key(from_hex(secret)) == advert.mask_key
        assert (is_seed, is_key) == (node != 5, node == 5)


def test_a_node_either_unmasks_or_signs_that_it_did_not(tmp_path):
    round = Round(tmp_path, 6)
    round.upload()
    early = round.exchange(SecAggStage.ABORT, dict.fromkeys((0, 1), b""))
    assert masking_server.recover(round.graph, round.setup, round.hidden, SIZE, round.exchange)
    late = round.exchange(SecAggStage.ABORT, dict.fromkeys(range(6), b""))
    assert late == early | dict.fromkeys(range(2, 6), REFUSAL)
    assert round.masker(0).respond(SecAggStage.UNMASK, round.masker(2).asked(SecAggStage.UNMASK)) == REFUSAL


@pytest.mark.parametrize("count", [3, 4, 6, 24])
def test_signatures_rule_out_a_sum_only_if_it_cannot_be_opened(tmp_path, monkeypatch, count):
    if count == 24:
        monkeypatch.setattr("fedledger.secure_aggregation.graph.reach_and_threshold", lambda _: (5, 4))
    ruled_out = []
    for signers in (count // 3, count // 3 + 1, count - 1):
        round = Round(tmp_path / str(len(ruled_out)), count)
        round.upload()
        signed = round.exchange(SecAggStage.ABORT, dict.fromkeys(range(signers), b""))
        aborts = Aborts(signatures={node: to_hex(it) for node, it in signed.items()})
        ruled_out.append(aborts.rule_out_unmasking(round.graph))
        with pytest.raises(TooFewNodes) if ruled_out[-1] else nullcontext():
            masking_server.recover(round.graph, round.setup, round.hidden, SIZE, round.exchange)
        assert not aborts.rule_out_unmasking(replace(round.graph, round=2))
    assert not ruled_out[0]
    assert ruled_out[1] == (count != 24)
    assert ruled_out[2]


def test_each_round_has_fresh_secrets_and_an_earlier_one_is_not_answered_again(tmp_path):
    round = Round(tmp_path, 3)
    first, earlier = PublicKeys.decode(round.masker(0).respond(SecAggStage.ADVERTISE, b"")), round.masker(0)
    (tmp_path / "0/.DS_Store").touch()
    round.graph = replace(round.graph, round=2)
    second = PublicKeys.decode(round.masker(0).respond(SecAggStage.ADVERTISE, b""))
    assert not {first.mask_key, first.cipher_key, first.seed_hash} & {*second.model_dump().values()}
    assert not (tmp_path / "0/1").exists()
    assert earlier.respond(SecAggStage.ABORT, b"") == REFUSAL


def test_a_stage_waits_a_sixth_of_the_deadline():
    started = time.monotonic()
    assert Mailbox(deadline_seconds=3).ask(1, SecAggStage.ADVERTISE, {0: b""}) == {}
    assert 0.5 <= time.monotonic() - started < 3


@pytest.mark.parametrize("size", [129, 1000])
def test_the_sparse_graph_keeps_each_chance_of_failure_under_its_bound(size):
    reach, threshold = reach_and_threshold(size)
    too_few_stay = stats.hypergeom.cdf(threshold - 1, size - 1, size - 1 - size // 3, 2 * reach)
    too_many_collude = stats.hypergeom.sf(threshold - 1, size - 1, size // 10, 2 * reach)
    assert size * max(too_few_stay, too_many_collude) <= 2**-30
