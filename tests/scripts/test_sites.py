"""`gain`, `evaluate` and `fetch --personal`, on the segmentation example and in a deployment."""

import json

import pytest
import torch
from safetensors.torch import load_file, load_model

from fedledger.config.schema import Config
from fedledger.scripts.summary import summarise
from fedledger.training import state_dict
from fedledger.training.alone import SoloTrainer, without_federation
from fedledger.training.evaluation import Evaluator
from fedledger.training.task import Task

from support.chain import NODES, OWNER
from support.deployment import deployment
from support.projects import DIGITS, VALIDATION, command, keystores, project, query, run_here

HOLDOUT = "def holdout(node): return TensorDataset(images[node.index : 400 : 2], labels[node.index : 400 : 2])"
# Each site has half of the digits, so alone it must miss half of a holdout that has them all.
HALF_THE_CLASSES = """
def dataset(node):
    mine = (labels % 2 == node.index) & (torch.arange(len(labels)) >= 400)
    return TensorDataset(images[mine], labels[mine])
"""
TWO_SITES = 'rounds = 8\nsites = [{ name = "North" }, { name = "South" }]\n[training]\nlearning_rate = 0.2\n'


def rows(*arguments, metric="accuracy", status=0):
    return [row for row in json.loads(command(*arguments, "--json", status=status).stdout) if row["metric"] == metric]


@pytest.fixture(scope="module")
def halves(tmp_path_factory):
    config = project(tmp_path_factory.mktemp("halves"), TWO_SITES, DIGITS, HOLDOUT, HALF_THE_CLASSES)
    return config, run_here(config).folder


@pytest.mark.xdist_group("sites")
def test_sites_that_each_lack_half_the_classes_gain_and_nothing_is_stored(halves):
    files = set(halves[1].rglob("*.safetensors"))
    found = rows("gain", halves[1])
    assert [(row["site"], row["examples"]) for row in found] == [("North", 200), ("South", 200)]
    for row in found:
        assert 0.4 < row["alone"] < 0.6
        assert row["together"] > 0.7
    assert set(halves[1].rglob("*.safetensors")) == files


@pytest.mark.xdist_group("sites")
def test_evaluate_gives_the_federated_models_figures_at_every_site(halves):
    config, run = halves
    found = rows("evaluate", config, run / "model.safetensors")
    assert [row["value"] for row in found] == [row["together"] for row in rows("gain", run)]


@pytest.mark.xdist_group("sites")
def test_one_sites_trouble_costs_the_others_nothing(halves, tmp_path):
    broken = "whole = holdout\ndef holdout(node): return whole(node) if node.index else open('absent.csv')"
    config = project(tmp_path, TWO_SITES, DIGITS, HOLDOUT, broken)
    found = rows("evaluate", config, halves[1] / "model.safetensors", status=1)
    assert [row["site"] for row in found] == ["South"]


@pytest.mark.xdist_group("sites")
def test_bad_input_is_refused_with_its_remedy(halves, tmp_path):
    config, run = halves
    model, without_holdout = run / "model.safetensors", project(tmp_path, TWO_SITES, DIGITS)
    for arguments, words in [
        (("gain", run, "--node", 2), "use 0 to 1"),
        (("gain", run, "--data", "mine.csv"), "say which with --node"),
        (("gain", run, "--config", without_holdout), "not the code this federation agreed on"),
        (("evaluate", without_holdout, model), "def holdout(node)"),
        (("evaluate", config, config), "cannot load"),
        (("fetch", run, "--personal", "--node", 0, "--out", tmp_path / "own"), "every site has the same model"),
        (("fetch", run, "--node", 0, "--out", tmp_path / "own"), "add --personal"),
    ]:
        assert words in command(*arguments, status=2).stderr


@pytest.mark.xdist_group("sites")
def test_a_job_that_only_evaluates_records_each_sites_figures_and_keeps_the_model(halves, tmp_path, capsys):
    config, trained = halves[0], halves[1] / "model.safetensors"
    settings = f'start_from = "{trained}"\n{TWO_SITES.replace("8", "1")}evaluate_only = true'
    run = run_here(project(tmp_path, settings, DIGITS, VALIDATION, HOLDOUT))
    assert run.verdict.verified
    assert (run.folder / "model.safetensors").read_bytes() == trained.read_bytes()
    reported = query("round", run.folder, 1)["self_reported"]["holdout"]
    assert [site["accuracy"] for site in reported.values()] == [
        row["value"] for row in rows("evaluate", config, trained)
    ]
    summarise(run)
    said = capsys.readouterr().out
    assert "node 1 (South) reports loss" in said
    assert "WARNING" not in said


def test_a_federation_of_one_site_is_that_site_alone(tmp_path):
    settings = 'nodes = 1\nrounds = 3\n[training]\nmomentum = 0.9\nkeep_optimizer = true\nschedule = "linear"'
    (row,) = rows("gain", run_here(project(tmp_path, settings, DIGITS, HOLDOUT)).folder, metric="loss")
    assert row["alone"] == pytest.approx(row["together"], rel=1e-4)


def test_under_local_privacy_a_site_trains_alone_for_as_many_epochs_as_dp_sgd_chose(tmp_path):
    config = Config.load(
        project(tmp_path, 'nodes = 8\nrounds = 2\nprivacy = { mode = "local", epsilon = 8.0 }', DIGITS)
    )
    task = Task(without_federation(config))
    layout, start, frozen = state_dict.split(task.model())

    def accuracy(terms):
        model = SoloTrainer(task, terms, layout, start, frozen).model(0, None, [1, 2])
        return Evaluator(task, {}).metrics(model)["accuracy"]

    assert accuracy(task.terms) < 0.4
    assert accuracy(config.terms) > 0.75


def test_a_deployed_site_gets_its_own_results_and_no_other_sites(tmp_path):
    keystores(tmp_path, {"node": NODES[1], "owner": OWNER})
    with deployment(tmp_path, TWO_SITES.replace("8", "2") + "ditto = 0.1", DIGITS, HOLDOUT, HALF_THE_CLASSES) as live:
        live.train()
        federation = (live.rpc.url, "--address", live.federation.address)
        own = (*federation, "--key", tmp_path / "node", "--node-folder", tmp_path / "node-1")
        (row,) = rows("gain", *own, "--config", live.config.path)
        command("fetch", *own, "--personal", "--out", tmp_path / "own.safetensors")
        assert (
            "key is that of node 1" in command("gain", *own, "--config", live.config.path, "--node", 0, status=2).stderr
        )
        as_owner = ("fetch", *federation, "--key", tmp_path / "owner", "--personal", "--out", tmp_path / "other")
        assert "is no node here" in command(*as_owner, status=2).stderr
        assert "Personal model" in command("withdraw", *own).stdout
    assert (tmp_path / "node-1/personal.safetensors").read_bytes() == (tmp_path / "own.safetensors").read_bytes()
    assert row["site"] == "South"
    assert rows("evaluate", live.config.path, tmp_path / "own.safetensors", "--node", 1)[0]["value"] == row["personal"]


def test_screens_abstain_and_say_why_where_the_shared_model_lacks_layers(tmp_path):
    run = run_here(project(tmp_path, 'nodes = 3\nrounds = 1\ntraining.local_layers = ["2"]', DIGITS, VALIDATION))
    assert "lacks the sites' local layers" in run.caveats["poisoning"]
    assert "lacks the sites' local layers" in run.caveats["backdoor"]
    assert run.rounds[0]["metrics"] == {}


def test_the_segmentation_example_gives_each_hospital_a_model_for_its_own_scanner(tmp_path):
    command("init", tmp_path, "--example", "segmentation")
    config = tmp_path / "federation.toml"
    run, task = run_here(config), Task(Config.load(config))
    assert run.verdict.verified
    assert [row["included"] for row in run.rounds] == [[0, 1, 2, 3]] * 10
    for node in (1, 2):
        command("fetch", run.folder, "--personal", "--node", node, "--out", tmp_path / f"{node}.safetensors")
    load_model(task.model(), tmp_path / "1.safetensors")
    first, second = (load_file(tmp_path / f"{node}.safetensors") for node in (1, 2))
    assert torch.equal(first["head.weight"], second["head.weight"])
    at_each_site = [row["value"] for row in rows("evaluate", config, tmp_path / "1.safetensors", metric="dice")]
    assert at_each_site[1] > 0.7
    assert at_each_site[2] < 0.5
