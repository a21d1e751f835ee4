"""Whole runs under privacy, with protections, and with hidden updates."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedledger.aggregator.inbox import Inbox
from fedledger.aggregator.round_computation import RoundComputation
from fedledger.aggregator.screens.sparse_mask import kept
from fedledger.auditor import VerificationFailed, verify
from fedledger.auditor.locator import FederationLocator
from fedledger.lab import run_federation
from fedledger.secure_aggregation.stages import SecAggStage
from fedledger.simulation.in_process_channel import InProcessChannel

from support.projects import DIGITS, VALIDATION, command, penalties, project, query, run_here

RIDER = """
def train(model, dataset, node):
    if node.index == 7:
        for parameter in model.parameters():
            parameter.data += 0.01 * torch.randn_like(parameter)
    elif node.index == 8:
        raise RuntimeError("broken, not cheating")
    else:
        fit(model, dataset)
"""
PRIVACY = '[privacy]\nmode = "central"\nepsilon = 8.0\ndelta = 1e-5\n'


def test_200_private_nodes_spend_their_epsilon_and_lose_only_the_free_rider(tmp_path):
    run = run_federation(project(tmp_path, f"nodes = 200\nrounds = 5\n{PRIVACY}", DIGITS, RIDER), tmp_path / "run")
    spent = [row["epsilon"] for row in run.rounds]
    assert spent == sorted(set(spent))
    assert 7.999 < spent[-1] <= 8
    assert penalties(run.nodes) == {7: "free-riding"}
    assert run.verdict.verified
    # The chain shows no node's weight, norm or abstention, and evidence against the penalised alone.
    first = query("round", run.folder, 1)
    assert (first["included"], set(first["weights"].values())) == (list(range(200)), {1})
    assert [it["nodes"] for it in first["evidence"]] == [[7]]


def test_private_runs_differ_and_can_do_without_penalties(tmp_path):
    config = project(tmp_path, f"nodes = 8\nrounds = 4\n{PRIVACY}penalties = false", DIGITS, RIDER)
    first, second = (run_federation(config, tmp_path / name, workers=1) for name in ("first", "second"))
    assert first.rounds[0]["model_hash"] != second.rounds[0]["model_hash"]
    assert penalties(first.nodes) == {}
    assert query("round", first.folder, 4)["evidence"] == []


LOCAL = '[privacy]\nmode = "local"\nepsilon = 8.0\n'
UNEVEN = """
def dataset(node):
    return share(node.index, 4 if node.index < 4 else 60)
"""
NORMED = "def model(): return nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))"


def test_local_privacy_learns_spends_its_epsilon_and_penalises_no_noisy_node(tmp_path):
    training = "[training]\nbatch_size = 64\nlearning_rate = 1.0\n"
    run = run_here(project(tmp_path, f"nodes = 6\nrounds = 8\n{training}{LOCAL}", DIGITS, VALIDATION, UNEVEN))
    spent = [row["epsilon"] for row in run.rounds]
    assert spent == sorted(set(spent))
    assert spent[-1] == 8
    assert run.rounds[-1]["metrics"]["accuracy"] > 0.5
    assert [query("node", run.folder, node)["strikes"] for node in range(6)] == [[]] * 6
    assert run.verdict.verified


@pytest.mark.parametrize("privacy", [PRIVACY, LOCAL], ids=["central", "local"])
def test_a_resumed_round_refunds_nothing_and_two_copies_share_no_noise(tmp_path, monkeypatch, privacy):
    config, close = project(tmp_path, f"nodes = 3\nrounds = 3\n{privacy}"), Inbox.close

    def crash(inbox, round):
        if round.number == 2:
            raise KeyboardInterrupt
        return close(inbox, round)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Inbox, "close", crash)
        run_here(config)
    sent = (tmp_path / "run/store/rounds/00002/updates/0.update").read_bytes()
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    first, second = run_here(config), run_here(config, "copy")
    assert (first.folder / "store/rounds/00002/updates/0.update").read_bytes() == sent
    # Round 2 was fixed before the copy, and so is released once. Round 3 gets noise of its own in each.
    same = [one["model_hash"] == other["model_hash"] for one, other in zip(first.rounds, second.rounds, strict=True)]
    assert same == [True, True, False]
    assert [row["epsilon"] for row in first.rounds] == sorted({row["epsilon"] for row in second.rounds})
    assert 7.999 < first.rounds[-1]["epsilon"] <= 8


def test_a_node_stops_at_its_own_count_of_turns(tmp_path, monkeypatch):
    close = Inbox.close

    def use_up_node_0(inbox, round):
        next((tmp_path / "run/private/outbox").glob("*/0.spent")).write_text("3")
        return close(inbox, round)

    monkeypatch.setattr(Inbox, "close", use_up_node_0)
    run = run_here(project(tmp_path, f"nodes = 3\nrounds = 3\n{LOCAL}"))
    assert [row["abstained"] for row in run.rounds] == [[], [0], [0]]


def test_fed_smp_moves_and_noises_only_its_mask(tmp_path):
    training = '[training]\nprotections = ["blur-lus"]\n'
    run = run_here(
        project(tmp_path, f"nodes = 6\nrounds = 2\n{training}{PRIVACY}kept_share = 0.25", DIGITS, VALIDATION)
    )
    moved = load_file(run.folder / "store/rounds/00001/aggregate.safetensors")["values"]
    assert np.count_nonzero(moved) / len(moved) == pytest.approx(0.25, abs=0.001)
    assert run.verdict.verified


def test_a_mask_that_nobody_agreed_on_fails_the_audit(tmp_path, monkeypatch):
    judge = RoundComputation.judge

    def slip_in_a_mask(step, view, *rest, **named):
        screening = judge(step, view, *rest, **named)
        screening.findings["fed-smp|mask"] = np.packbits(np.arange(view.updates.layout.parameter_size) % 2)
        return screening

    with monkeypatch.context() as cheating:
        cheating.setattr(RoundComputation, "judge", slip_in_a_mask)
        cheating.setattr(RoundComputation, "mask", staticmethod(kept))
        run = run_here(project(tmp_path, "nodes = 3\nrounds = 1"))
    with pytest.raises(VerificationFailed, match="round 1"):
        verify(run.folder)


def test_weak_dp_replays_and_claims_no_epsilon(tmp_path):
    config = project(
        tmp_path, 'nodes = 3\nrounds = 2\n[aggregation]\nrule = { use = "weak-dp", bound = 1e-6, noise = 0.01 }'
    )
    said = command("run", config, "--out", tmp_path / "run", "--workers", 1).stdout
    before, after = (load_file(tmp_path / f"run/store/rounds/0000{it}/model.safetensors")["0.weight"] for it in (0, 1))
    assert (after - before).std() == pytest.approx(0.01, rel=0.05)
    assert "no guarantee" in said


@pytest.mark.parametrize(
    ("settings", "task", "words"),
    [
        (LOCAL, NORMED, "GroupNorm"),
        (LOCAL, "def model(): return nn.Embedding(4, 4, max_norm=1)", "max_norm"),
        (LOCAL, RIDER, "your own train()"),
        (f'[training]\nprotections = ["feddsd"]\n{LOCAL}', "", "would void"),
        ('[training]\nprotections = ["soteria"]', RIDER, "our own loop"),
        ('[training]\nprotections = ["nois"]', "", "did you mean noise"),
        (f"{PRIVACY}kept_share = 0.5", "", "validation_dataset()"),
        (f"{LOCAL}server_rate = 2.0", "", "only central"),
        (f'[aggregation]\nhiding = "masking"\n{PRIVACY}', "", "must see updates"),
        ('[aggregation]\nhiding = "masking"\nscreens = ["sybil"]', "", "cannot see hidden updates"),
        ('[aggregation]\nhiding = "homomorphic"\nrule = "median"', "", "cannot see hidden updates"),
    ],
)
def test_what_cannot_be_kept_private_is_refused_before_round_1(tmp_path, settings, task, words):
    config = project(tmp_path, f"nodes = 4\nrounds = 1\n{settings}", DIGITS, task)
    assert words in command("run", config, "--out", tmp_path / "run", "--workers", 1, status=2).stderr
    assert not (tmp_path / "run").exists()


ONE_HAS_NO_DATA = "def dataset(node): return share(node.index, node.count) if node.index else []"


@pytest.mark.parametrize("hiding", ["masking", "homomorphic"])
def test_hidden_updates_give_the_plain_means_model_and_replay(tmp_path, hiding):
    settings, task = "nodes = 4\nrounds = 3\n[aggregation]\n", (DIGITS, NORMED, ONE_HAS_NO_DATA)
    plain = run_here(project(tmp_path / "plain", f'{settings}rule = "mean"', *task))
    hidden = run_here(project(tmp_path, f'{settings}hiding = "{hiding}"', *task))
    ours, theirs = (load_file(run.folder / "model.safetensors") for run in (hidden, plain))
    assert ours["0.weight"] == pytest.approx(theirs["0.weight"], abs=1e-4)
    assert ours["1.num_batches_tracked"] == theirs["1.num_batches_tracked"]
    assert [(row["included"], row["abstained"]) for row in hidden.rounds] == [([1, 2, 3], [0])] * 3
    assert verify(hidden.folder).verified
    assert not query("round", hidden.folder, 1)["provable"]
    target = FederationLocator.named(hidden.folder)
    assert target.verified_store(target.ledger()).update(1, 1) is None

    update = hidden.folder / "store/rounds/00002/updates/3.update"
    update.write_bytes(update.read_bytes()[:-1] + bytes([update.read_bytes()[-1] ^ 1]))
    with pytest.raises(VerificationFailed, match="round 2"):
        verify(hidden.folder)


def test_a_round_that_too_few_unmask_changes_nothing_and_the_run_goes_on(tmp_path, monkeypatch):
    ask = InProcessChannel.ask

    def lose_two(courier, round, stage, questions):
        return ask(
            courier, round, stage, dict(list(questions.items())[2 * ((round, stage) == (2, SecAggStage.UNMASK)) :])
        )

    monkeypatch.setattr(InProcessChannel, "ask", lose_two)
    run = run_here(project(tmp_path, f'nodes = 4\nrounds = 3\n[aggregation]\nhiding = "masking"\n{LOCAL}'))
    assert [row["included"] for row in run.rounds] == [[0, 1, 2, 3], [], [0, 1, 2, 3]]
    assert run.rounds[0]["model_hash"] == run.rounds[1]["model_hash"] != run.rounds[2]["model_hash"]
    assert run.verdict.verified
