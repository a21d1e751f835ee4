"""An aggregator that writes consistent files about the wrong computation."""

from dataclasses import replace

import pytest

from fedledger.aggregator import loop
from fedledger.aggregator.step import Step
from fedledger.auditor import VerificationFailed
from fedledger.lab import run_federation
from fedledger.record import Kernel, Measurement

from support.projects import project, query

TINY = """
import torch
from torch import nn

def model():
    return nn.Linear(4, 2)

def dataset(node):
    return [0]

def train(model, dataset, node):
    model.weight.data += torch.randn(2, 4)
"""
PRIVATE = '[privacy]\nmode = "central"\nepsilon = 8.0'


class OffByOne(Step):
    def aggregate(self, *arguments):
        aggregate = super().aggregate(*arguments)
        aggregate.values[3] += 1
        return aggregate


class OtherRule(Step):
    def recipe(self, *arguments):
        return super().recipe(*arguments).model_copy(update={"kernel": Kernel.TRIMMED_SUM, "trim": 1})


class NoNoise(Step):
    def aggregate(self, view, attendance, recipe, seed):
        return super().aggregate(view, attendance, recipe.model_copy(update={"kernel": Kernel.WEIGHTED_SUM}), seed)


class InventedScores(Step):
    def judge(self, *arguments):
        judgement = super().judge(*arguments)
        return replace(judgement, measurements=judgement.measurements | {"free-riding": Measurement(scores={1: 0})})


@pytest.mark.parametrize(
    ("cheat", "config", "check"),
    [
        (OffByOne, "", "aggregate"),
        (OtherRule, "", "weights"),
        (NoNoise, PRIVATE, "aggregate"),
        (InventedScores, "", "screens"),
    ],
)
def test_the_audit_names_the_cheat_and_no_node_pays(tmp_path, monkeypatch, cheat, config, check):
    monkeypatch.setattr(loop, "Step", cheat)
    with pytest.raises(VerificationFailed, match=f"round 1, check {check}"):
        run_federation(project(tmp_path, f"nodes = 3\nrounds = 4\n{config}", TINY), tmp_path / "run", workers=1)
    nodes = query("nodes", tmp_path / "run")
    assert [(node["status"], node["slashed"]) for node in nodes] == [("active", 0)] * 3
    assert [it["stage"] for it in nodes[1]["penalties"]] == ["rejected"] * (cheat is InventedScores)
