"""Each defence that acts on a round, against the attack that it was made for, beside the plain mean."""

import json
from dataclasses import replace

import numpy as np
import pytest
from web3.exceptions import ContractLogicError

from fedledger.aggregator.rules import RULES
from fedledger.aggregator.screens import DEFAULT_SCREENS, SCREENS
from fedledger.auditor import VerificationFailed
from fedledger.auditor.locator import FederationLocator
from fedledger.contracts import polls
from fedledger.lab import run_grid
from fedledger.lab.attacks.aggregators import Cheat, corruption
from fedledger.node.voting import Voter
from fedledger.protocol.document import to_hex
from fedledger.protocol.node_metadata import NodeMetadata, Vote
from fedledger.simulation.keyring import own_key, role_key
from fedledger.training.validation import Validation

from support.lab import TRAINING, cell
from support.projects import DIGITS, LINEAR, VALIDATION, command, project, query, run_here

pytestmark = pytest.mark.xdist_group("catalogue")

FLIP = '{ use = "sign-flip", scale = 10.0 }'
BACKDOOR = '{ use = "pixel", share = 0.5, epochs = 2 }'
AGAINST_FLIPS = [
    *("median", "trimmed-mean", "krum", "multi-krum", "bulyan", "geometric-median"),
    *("centered-clipping", "nnm", "dnc", "fltrust", "sign-vote", "residual", "attention", "sniper"),
    *("autoencoder", "spectral"),
]
AGAINST_BACKDOORS = ["robust-rate", "flame", "deepsight", "alignins"]
OTHERS = ["clipped-mean", "weak-dp", "foolsgold", "dagmm", "std-dagmm", "loss-monitor", "validation-accuracy", "pdgan"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One for all, so that each control is played once."""
    return tmp_path_factory.mktemp("catalogue")


def both(folder, defence, attack, **settings):
    plain, defended = (cell(folder, name, attack, **settings)[0] for name in ("mean", defence))
    assert defended.honest_penalised == 0
    assert defended.cheaters_penalised == 0
    return plain, defended


def test_every_method_has_a_trial_here():
    assert {*AGAINST_FLIPS, *AGAINST_BACKDOORS, *OTHERS} == {*RULES, *SCREENS} - {"mean", *DEFAULT_SCREENS}


@pytest.mark.parametrize("defence", AGAINST_FLIPS)
def test_it_withstands_scaled_sign_flips(folder, defence):
    plain, defended = both(folder, defence, FLIP)
    assert plain.curve[-1] < 0.2
    # These two learn more slowly, since they discard much.
    assert defended.curve[-1] > (0.7 if defence in ("sign-vote", "krum") else 0.9)


def test_clipping_leaves_scaled_flips_the_power_of_flips_at_its_bound(folder):
    plain, clipped = both(folder, "clipped-mean", FLIP)
    at_the_bound, _ = cell(folder, "mean", '{ use = "sign-flip", scale = 3.0 }')
    assert plain.curve[-1] < 0.2
    assert at_the_bound.curve[-1] > plain.curve[-1] + 0.3
    assert clipped.curve[-1] > at_the_bound.curve[-1] - 0.05


@pytest.mark.parametrize("defence", AGAINST_BACKDOORS)
def test_it_keeps_a_backdoor_out(folder, defence):
    plain, defended = both(folder, defence, BACKDOOR, rounds=8)
    assert plain.attack_success > 0.6
    assert defended.attack_success < 0.05
    assert defended.curve[-1] > 0.9


def test_a_norm_bound_stops_model_replacement(folder):
    defence = '{ rule = { use = "weak-dp", relative = true, bound = 1.0 } }'
    plain, defended = both(folder, defence, '{ use = "replacement", start = 6, epochs = 3 }')
    assert plain.attack_success > 0.9
    assert defended.attack_success < 0.05
    assert defended.curve[-1] > 0.9


def test_fltrust_needs_no_honest_majority(folder):
    plain, defended = both(folder, "fltrust", "label-flip", hostile=8)
    assert plain.curve[-1] < 0.2
    assert defended.curve[-1] > 0.85


def test_foolsgold_stops_a_majority_of_sybils(folder):
    (folder / "sybils.py").write_text(
        "from fedledger.lab.attacks.poisoning import TargetedFlip\n"
        "class Sybils(TargetedFlip):\n"
        "    def poison(self, scene, node):\n"
        "        return super().poison(scene, scene.cast.nodes[0])\n"
    )
    plain, defended = both(folder, "foolsgold", "sybils.py:Sybils", hostile=7)
    assert plain.attack_success > 0.5
    assert defended.attack_success < 0.1
    assert defended.cheaters_left_out == 1


@pytest.mark.parametrize("defence", ["dagmm", "std-dagmm"])
def test_it_leaves_free_riders_out(folder, defence):
    plain, defended = both(folder, defence, "random-rider")
    assert plain.cheaters_left_out == 0
    assert defended.cheaters_left_out == 1
    assert defended.honest_left_out < 0.05


def test_loss_monitoring_finds_sybils_behind_their_noise(folder):
    plain, defended = both(folder, "loss-monitor", "noisy-sybils")
    assert plain.curve[-1] < 0.2
    assert defended.curve[-1] > 0.9
    assert defended.honest_left_out == 0


@pytest.mark.parametrize("defence", ["validation-accuracy", "pdgan"])
def test_it_leaves_flipped_labels_out(folder, defence):
    plain, defended = both(folder, defence, "label-flip", hostile=5)
    assert plain.curve[-1] < 0.82 < 0.9 < defended.curve[-1]


def test_generated_poison_takes_a_class_that_flipping_alone_does_not(folder):
    flipped, generated = (cell(folder, "mean", attack)[0] for attack in ("targeted-flip", "gan-poison"))
    assert flipped.attack_success < 0.1 < 0.25 < generated.attack_success


def test_the_nodes_vote_a_replaced_model_out_on_chain(folder):
    review = '{ rule = "mean", review = { use = "baffle", lookback = 8 } }'
    attack = '{ use = "replacement", start = 14, last = 14, epochs = 3 }'
    plain, defended = both(folder, review, attack, rounds=15)
    assert plain.attack_success > 0.6
    assert defended.success_curve[-2] > 0.9
    assert defended.attack_success < 0.05

    run = cell(folder, review, attack, rounds=15)[1] / "run"
    before, last = query("round", run, 13), query("round", run, 15)
    assert last["restored"]
    assert last["model_hash"] == before["model_hash"]
    ledger = FederationLocator.named(run).ledger()
    request, poll = ledger.federation.connection.request, last["votes"]["transaction"]
    logged = [bool(int(log["data"][-1])) for log in request("eth_getTransactionReceipt", poll)["logs"]]
    assert logged == list(last["votes"]["poisoned"].values())
    assert not polls.holds(ledger, poll, 14, {})


def test_a_vote_against_the_starting_model_restores_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(Voter, "poisoned", lambda _, node, data, round: round == 1 or None)
    review = '[aggregation]\nrule = "mean"\nreview = { use = "baffle", lookback = 8 }'
    run = run_here(project(tmp_path, f"nodes = 2\nrounds = 10\n{review}", LINEAR))
    first = query("round", run.folder, 1)
    assert list(first["votes"]["poisoned"].values()) == [True, True]
    assert not first["restored"]
    assert first["model_hash"] != first["previous_model_hash"]


def test_a_poll_takes_no_vote_that_its_node_did_not_sign(tmp_path):
    target = FederationLocator.named(run_here(project(tmp_path, "nodes = 2\nrounds = 1", LINEAR)).folder)
    with target.writable() as ledger:
        signature = to_hex(ledger.federation.domain.vote(1, False).sign(own_key(target.folder, 0)))
        true, turned = ({0: NodeMetadata(vote=Vote(poisoned=vote, signature=signature))} for vote in (False, True))
        key = role_key(target.folder, "aggregator")
        assert polls.holds(ledger, polls.post(ledger, key, 1, true), 1, true)
        with pytest.raises(ContractLogicError):
            polls.post(ledger, key, 1, turned)


class Biased(Cheat):
    """Records an accuracy that would leave node 0 out, and the weights that follow from it."""

    def judge(self, view, *arguments):
        screening, name = super().judge(view, *arguments), "validation-accuracy"
        if view.round == self.round:
            screening.findings[f"{name}|accuracies"][0] = 0
            own = screening.measurements[name]
            return replace(screening, measurements={name: own.model_copy(update={"scores": own.scores | {0: 0}})})
        return screening


def test_an_auditor_takes_rounding_on_a_limit_but_no_invented_figure(tmp_path, monkeypatch):
    screens = '[aggregation]\nscreens = [{ use = "validation-accuracy", share = 1.0 }]'
    config = project(tmp_path, f"nodes = 5\nrounds = 3\n{screens}", DIGITS, VALIDATION)
    with pytest.raises(VerificationFailed, match="round 2, check screens"):
        run_here(config, "biased", corruption(Biased, 2))

    random = np.random.default_rng(0)
    monkeypatch.setattr(Validation, "measures", lambda *_: {"accuracy": 0.5 + random.uniform(-1e-3, 1e-3)})
    run = run_here(config)
    assert run.verdict.verified
    assert [len(row["excluded"]) for row in run.rounds] == [2, 2, 2]


@pytest.mark.parametrize("method", ['rule = "centered-clipping"', 'screens = ["foolsgold", "spectral"]'])
def test_a_method_keeps_its_state_over_a_restart(tmp_path, method):
    config = project(tmp_path, f"nodes = 4\nrounds = 4\n[aggregation]\n{method}", DIGITS, VALIDATION)

    def interrupt(aggregator):
        def accept(round, *rest, true=aggregator.inbox.accept):
            if round == 3:
                raise InterruptedError
            return true(round, *rest)

        aggregator.inbox.accept = accept

    with pytest.raises(InterruptedError):
        run_here(config, "resumed", interrupt)
    resumed, whole = run_here(config, "resumed"), run_here(config)
    assert resumed.rounds[-1]["model_hash"] == whole.rounds[-1]["model_hash"]


REGRESSION = """
def model(): return nn.Linear(64, 1)
def loss(outputs, targets): return (outputs[:, 0] - targets).square().mean()
"""


@pytest.mark.parametrize(
    ("config", "task", "words"),
    [
        ('nodes = 6\n[aggregation]\nrule = "bulyan"', "", "bulyan needs 7 nodes"),
        ('nodes = 9\n[aggregation]\nrule = "attention"', VALIDATION, "attention needs 10 nodes"),
        ('nodes = 2\n[aggregation]\nscreens = ["flame"]', "", "flame needs 3 nodes"),
        ('nodes = 65\n[aggregation]\nscreens = ["sniper"]', "", "at most 64"),
        ('nodes = 5\n[aggregation]\nrule = "fltrust"', "", "fltrust needs a validation_dataset()"),
        ('nodes = 5\n[aggregation]\nscreens = ["pdgan"]', VALIDATION + REGRESSION, "a score for each class"),
        ('nodes = 5\n[aggregation]\nscreens = ["sniper"]\n[privacy]\nmode = "central"\nepsilon = 8.0', "", "fixes"),
        ('nodes = 5\n[aggregation]\nreview = { use = "baffle", lookback = 30 }', "", "first vote comes in round 32"),
        ('nodes = 5\n[aggregation]\nreview = "baffle"', REGRESSION, "has no classes"),
        ('nodes = 5\n[aggregation]\nreview = "baffle"\nhiding = "masking"', "", "would give data away"),
        ('nodes = 5\n[training]\ncleansing = "de-pois"', "", "add validation_dataset()"),
        ('nodes = 5\n[training]\ncleansing = "bic"\n[privacy]\nmode = "local"\nepsilon = 8.0', "", "would void"),
    ],
)
def test_a_method_whose_conditions_are_not_met_is_refused_before_anything_is_written(tmp_path, config, task, words):
    path = project(tmp_path, f"rounds = 25\n{config}", DIGITS, task)
    assert words in command("run", path, "--out", tmp_path / "run", status=2).stderr
    assert not (tmp_path / "run").exists()


OWN = """
import numpy as np

def smoothed(view, weights):
    view.state["last"] = (view.state.get("last", 0) + weights @ view.updates.floats / weights.sum()) / 1.5
    return view.state["last"]

def short(view):
    norms = np.linalg.norm(view.updates.floats, axis=1)
    return norms < 2 * np.median(norms)

def reverse(scene, node, scale):
    return -scale * scene.train(node)
"""


def test_a_researchers_own_rule_screen_and_attack_join_a_table(tmp_path):
    (tmp_path / "mine.py").write_text(OWN)
    attacks = 'attacks = [{ use = "mine.py:reverse", scale = 20, start = 2 }]\nbaseline = "none"'
    defences = 'defences = ["mean", { rule = "mine.py:smoothed", screens = ["mine.py:short"] }]'
    (tmp_path / "grid.toml").write_text(f'data = "digits"\nnodes = 5\nrounds = 4\n{attacks}\n{defences}{TRAINING}')
    rows = run_grid(tmp_path / "grid.toml", tmp_path / "out", workers=1)
    plain, plain_attacked, own, own_attacked = (row["curve"][-1] for row in rows)
    assert plain_attacked < 0.85 < plain
    assert own > 0.85
    assert own_attacked > 0.85
    assert json.loads((tmp_path / "out/table.json").read_text())[3]["cheaters_left_out"] == 1

    (tmp_path / "mine.py").write_text(OWN.replace("-scale *", "0 * scale +"))
    assert all(row["curve"][-1] > 0.85 for row in run_grid(tmp_path / "grid.toml", tmp_path / "out", workers=1))
