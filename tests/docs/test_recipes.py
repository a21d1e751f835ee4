"""The manual's recipes for other training libraries, each as its page gives it."""

import re

import pytest

from fedledger.config.schema import Config
from fedledger.training import state_dict
from fedledger.training.preflight import check_node
from fedledger.training.task import Task
from fedledger.training.trainer import Trainer

from support.projects import ROOT, run_here

RECIPES = {"lightning": "accuracy", "hugging-face": "accuracy", "monai": "dice"}


@pytest.fixture(params=RECIPES)
def recipe(request, tmp_path, monkeypatch):
    text = (ROOT / f"docs/how-to/{request.param}.md").read_text("utf-8")
    for name, content in re.findall(r'```\w+ title="(.*?)"\n(.*?)```', text, re.DOTALL):
        (tmp_path / name).write_text(content)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return tmp_path / "federation.toml", RECIPES[request.param]


@pytest.mark.xdist_group("recipes")
def test_a_recipe_learns_at_every_site_and_verifies(recipe):
    config, metric = recipe
    run = run_here(config)
    assert run.verdict.verified
    assert [row["included"] for row in run.rounds] == [[0, 1, 2]] * 3
    assert run.rounds[-1]["metrics"][metric] > 0.8
    assert {path.name for path in config.parent.iterdir()} <= {"task.py", "federation.toml", "run", "__pycache__"}


@pytest.mark.xdist_group("recipes")
def test_a_recipe_passes_the_check_before_staking_and_repeats_its_turn(recipe):
    task = Task(Config.load(recipe[0]))
    check_node(task, 0, None)
    layout, weights, frozen = state_dict.split(task.model())
    first, again = (Trainer(task, layout, frozen).turn(0, None, 1, weights, None)[0] for _ in range(2))
    assert first.values.tobytes() == again.values.tobytes()
