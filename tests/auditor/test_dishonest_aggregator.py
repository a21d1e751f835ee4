"""Each way for an aggregator to cheat in round 2, and whether a proof or the auditors catch it."""

from dataclasses import replace

import pytest

from fedledger.auditor import VerificationFailed
from fedledger.auditor.locator import FederationLocator
from fedledger.lab.attacks.aggregators import Cheat, OffByOne, corruption
from fedledger.protocol.round_record import Kernel, ScreenScores
from fedledger.storage.store import update_file

from support.deployment import TINY
from support.projects import command, project, query, run_here

PRIVATE = '[privacy]\nmode = "central"\nepsilon = 8.0'
MASKED = '[aggregation]\nhiding = "masking"'


class Dropped(Cheat):
    def forge(self, honest, view, recipe):
        return honest(recipe=recipe.model_copy(update={"weights": [0, *recipe.weights[1:]]}))


class Substituted(Cheat):
    def forge(self, honest, view, recipe):
        return honest(view=replace(view, updates=replace(view.updates, vectors=tuple(view.updates.values[[1, 1, 2]]))))


class OtherRule(Cheat):
    def forge(self, honest, view, recipe):
        return honest(recipe=recipe.model_copy(update={"kernel": Kernel.TRIMMED_SUM, "parameter": 1}))


class NoNoise(Cheat):
    def forge(self, honest, view, recipe):
        return honest(recipe=recipe.model_copy(update={"kernel": Kernel.WEIGHTED_SUM}))


class OtherWeights(Cheat):
    def plan(self, updates, round_submissions, measurements):
        recipe = super().plan(updates, round_submissions, measurements)
        self.calls.append(None)
        return recipe.model_copy(update={"weights": [1, 1000, 1000]}) if len(self.calls) == self.round else recipe

    calls = []


class InventedEvidence(Cheat):
    def judge(self, view, *arguments):
        screening = super().judge(view, *arguments)
        invented = {"free-riding": ScreenScores(scores={1: 0})} if view.round >= self.round else {}
        return replace(screening, measurements=screening.measurements | invented)


class WrongNextModel(Cheat):
    def model(self, context, *arguments):
        stepped = super().model(context, *arguments)
        if context.number == self.round:
            stepped["bias"].view("u4")[1] ^= 1
        return stepped


def withheld_update(aggregator):
    def run(*arguments):
        true_run(*arguments)
        aggregator.verified_store.source.remove(update_file(2, 1))

    true_run, aggregator.run = aggregator.run, run


@pytest.mark.parametrize(
    ("corrupt", "config", "check", "caught_by"),
    [
        pytest.param(corruption(OffByOne, 2), "", "aggregate", "proof", id="off by one"),
        pytest.param(
            corruption(OffByOne, 2), '[aggregation]\nrule = "median"', "aggregate", "proof", id="median off by one"
        ),
        pytest.param(
            corruption(OffByOne, 2), '[aggregation]\nrule = "sign-vote"', "aggregate", "proof", id="vote off by one"
        ),
        pytest.param(corruption(Dropped, 2), "", "aggregate", "proof", id="dropped update"),
        pytest.param(corruption(Substituted, 2), "", "aggregate", "proof", id="substituted update"),
        pytest.param(corruption(OtherRule, 2), "", "aggregate", "proof", id="another rule"),
        pytest.param(corruption(WrongNextModel, 2), "", "step", "proof", id="wrong next model"),
        pytest.param(corruption(OtherWeights, 2), "", "weights", "auditors", id="other weights"),
        pytest.param(corruption(InventedEvidence, 2), "", "screens", "auditors", id="invented evidence"),
        pytest.param(corruption(NoNoise, 2), PRIVATE, "aggregate", "auditors", id="skipped noise"),
        pytest.param(corruption(OffByOne, 2), MASKED, "aggregate", "auditors", id="masked off by one"),
        pytest.param(withheld_update, "", "updates", "auditors", id="withheld update"),
    ],
)
def test_the_cheat_costs_the_bond_and_training_recovers(tmp_path, corrupt, config, check, caught_by):
    path = project(tmp_path, f"nodes = 3\nrounds = 5\n{config}", TINY)
    with pytest.raises(VerificationFailed, match=f"round 2, check {check}"):
        run_here(path, corrupt=corrupt)
    ledger = FederationLocator.named(tmp_path / "run").ledger()
    assert ledger.rounds[1].overturned_by == {"proof": ledger.auditors[0], "auditors": "auditors"}[caught_by]
    # A missing file may be the disk's doing, so it costs the round alone.
    assert ledger.bonds == {ledger.aggregator: "staked" if corrupt is withheld_update else "pool"}
    assert [(node.status, node.place) for node in ledger.nodes] == [("active", "staked")] * 3
    assert [it.stage for it in ledger.nodes[1].penalties] == (["undone"] if check == "screens" else [])
    assert query("model", tmp_path / "run", tmp_path / "run/model.safetensors")["round"] == 1

    resumed = run_here(path)
    # Spent privacy is not refunded, so the private run has no turn left.
    standing = [1] if config == PRIVATE else [1, 6, 7, 8, 9]
    assert [row["round"] for row in resumed.rounds if not row["overturned"]] == standing
    assert resumed.verdict.verified
    assert resumed.verdict.overturned == [2, 3, 4, 5]


def test_the_demo_catches_its_aggregator_and_an_honest_round_gives_nothing_to_dispute(tmp_path):
    said = command("demo", "--cheating-aggregator", "--out", tmp_path).output
    assert "Round 3 is overturned by a proof" in said
    assert "Audit:     verified" in said
    assert "nothing to dispute" in command("audit", "dispute", tmp_path, 7, status=1).stderr
