"""The lab on the digits, and through it the default defence."""

import csv
import json

import numpy as np
import pytest
from safetensors.torch import load_model, save_file

from fedledger.aggregator.screens.backdoor.hedging import floor
from fedledger.config.schema import Config
from fedledger.lab import run_grid
from fedledger.lab.attacks import ATTACKS
from fedledger.lab.attacks.attack import AttackerSet
from fedledger.training.task import Task

from support.lab import TRAINING
from support.projects import DIGITS, command, project, query

FEDERATION = 'data = "digits"\nvalidation = 200\nnodes = 12\nhostile = 3\nseeds = [100]\n'


def grid(folder, text):
    (folder / "grid.toml").write_text(text + TRAINING)
    return folder / "grid.toml"


def rows_of(folder, text):
    return {row["attack"]: row for row in run_grid(grid(folder, text), folder / "out", workers=1)}


def test_cheaters_are_caught_under_the_right_name_and_poison_costs_only_weight(tmp_path):
    attacks = (
        '["delta-rider", { use = "clones", noise = 0.3 }, { use = "pixel", start = 3 }, "sign-flip", "label-flip"]'
    )
    rows = rows_of(tmp_path, f"{FEDERATION}rounds = 8\nattacks = {attacks}")
    assert [row["cheaters_caught"] for row in rows.values()] == [0, 3, 3, 3, 0, 0]
    # Statistics suspend, and never forfeit.
    assert [row["cheaters_slashed"] for row in rows.values()] == [0] * 6
    for name in ("sign-flip", "label-flip"):
        assert rows[name]["cheaters_penalised"] == 0
        assert rows[name]["cheaters_left_out"] > 0.8
    assert rows["pixel start=3"]["attack_success"] < rows["pixel start=3"]["unattacked_success"] + 0.05
    for row in rows.values():
        assert row["honest_penalised"] == 0
        assert row["accuracy"] > row["unattacked_accuracy"] - 0.02


def test_a_backdoor_that_is_not_learnt_yet_is_kept_out_and_a_one_class_site_is_not():
    targets = np.eye(10)

    def floor_of(probabilities):
        return floor(probabilities, np.arange(10))

    assert floor_of(0.7 * targets + 0.3 * np.eye(10)[4]) == pytest.approx(0.3)
    assert floor_of(0.05 * targets + 0.95 * np.eye(10)[4]) < 1e-6
    assert floor_of(targets) < 1e-6
    assert floor_of(0.8 * targets + 0.02) < 1e-6


def test_a_cell_that_reuses_updates_ends_with_the_bits_of_one_that_trains(tmp_path):
    models = []
    for folder, first in ((tmp_path / "shared", '"none", '), (tmp_path / "alone", "")):
        folder.mkdir()
        text = f'{FEDERATION}rounds = 3\nattacks = [{first}{{ use = "noisy-labels", start = 3 }}]'
        row = rows_of(folder, text)["noisy-labels start=3"]
        models.append((folder / "out/cells" / row["cell"] / "run/model.safetensors").read_bytes())
    assert (tmp_path / "shared/out/turns").exists()
    assert not (tmp_path / "alone/out/turns").exists()
    assert models[0] == models[1]


def test_cheating_on_and_off_is_caught_too(tmp_path):
    attacks = '[{ use = "delta-rider", period = 2 }, { use = "pixel", period = 2 }]'
    rows = rows_of(tmp_path, f"{FEDERATION}rounds = 10\nattacks = {attacks}")
    assert [(row["cheaters_caught"], row["honest_penalised"]) for row in rows.values()] == [(0, 0), (3, 0), (3, 0)]


def test_unusual_and_imitated_nodes_are_never_penalised(tmp_path):
    attacks = '[{ use = "twins", negative = true }, "miscoded", "framing"]'
    rows = rows_of(
        tmp_path, f'{FEDERATION}rounds = 8\nattacks = {attacks}\nsplits = [{{ use = "classes", per_node = 1 }}]'
    )
    assert [row["honest_penalised"] for row in rows.values()] == [0] * 4


def test_every_attack_changes_the_model_and_a_grid_resumes(tmp_path):
    small = FEDERATION.replace("12", "6") + "examples = 600\nrounds = 2\n"
    on_images = [name for name in ATTACKS if name != "word-trigger"]
    text = f'{small}defences = ["mean"]\nattacks = {json.dumps(on_images)}'
    rows = rows_of(tmp_path, text)
    models = {name: (tmp_path / "out/cells" / row["cell"] / "run/model.safetensors") for name, row in rows.items()}
    assert [name for name, path in models.items() if path.read_bytes() == models["none"].read_bytes()] == ["none"]
    times = [path.stat().st_mtime_ns for path in models.values()]
    assert "constrain-and-scale" in command("lab", "run", tmp_path / "grid.toml", "--out", tmp_path / "out").stdout
    assert [path.stat().st_mtime_ns for path in models.values()] == times
    with (tmp_path / "out/table.csv").open() as file:
        assert [float(row["accuracy"]) for row in csv.DictReader(file)] == [row["accuracy"] for row in rows.values()]
    assert (tmp_path / "out/attack-success.png").read_bytes().startswith(b"\x89PNG")


def test_an_attack_that_wrecks_the_model_is_a_result(tmp_path):
    attack = '{ use = "sign-flip", scale = 1e12 }'
    row = list(rows_of(tmp_path, f'{FEDERATION}rounds = 12\ndefences = ["mean"]\nattacks = [{attack}]').values())[1]
    assert len(row["curve"]) < 12
    assert row["accuracy"] < 0.3


def test_a_grid_runs_on_the_users_own_task_in_parallel(tmp_path):
    project(tmp_path, "", DIGITS)
    text = 'task = "task.py"\nnodes = 5\nrounds = 6\nattacks = ["ipm"]\ndefences = ["mean", "median"]'
    rows = run_grid(grid(tmp_path, text), tmp_path / "out", workers=2)
    plain, robust = (row["accuracy"] for row in rows if row["attack"] == "ipm")
    assert plain < 0.3 < 0.8 < robust


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("nodes = 5\nrounds = 1", "name a data set"),
        (f'{FEDERATION}rounds = 1\nattacks = ["pixle"]', "did you mean pixel"),
        (f"{FEDERATION}rounds = 1\nexamples = 5000", "examples: digits has 1297"),
        (f"{FEDERATION}rounds = 1\nseed = 1", "set by seeds"),
        ('data = "mnist"\ndata_folder = "absent"\nnodes = 5\nrounds = 1', "data_folder"),
    ],
)
def test_a_bad_grid_writes_nothing(tmp_path, text, words):
    assert words in command("lab", "run", grid(tmp_path, text), "--out", tmp_path / "out", status=2).stderr
    assert not (tmp_path / "out").exists()


def test_every_method_is_listed_and_described():
    listed = json.loads(command("lab", "list", "--json").stdout)
    assert {row["name"] for row in listed if row["kind"] == "attack"} == ATTACKS.keys()
    assert [row["name"] for row in listed if not row["about"]] == []


def test_a_backdoor_found_later_is_traced_charged_and_repaired(tmp_path):
    row = rows_of(tmp_path, f'{FEDERATION}rounds = 10\nattacks = ["pixel"]\ndefences = ["mean"]')["pixel"]
    cell = tmp_path / "out/cells" / row["cell"]
    run, attackers = cell / "run", AttackerSet(Task(Config.load(cell / "federation.toml")), 3)
    (inputs, labels), stamped = attackers.test, ATTACKS["pixel"]().probe(attackers)
    save_file(
        {"inputs": stamped[:40], "labels": labels[labels != attackers.target][:40]}, tmp_path / "wrong.safetensors"
    )
    assert row["attack_success"] > 0.7
    assert sorted(map(int, query("trace", run, tmp_path / "wrong.safetensors", "--charge")["named"])) == sorted(
        attackers.nodes
    )
    assert [node["index"] for node in query("nodes", run) if node["status"] == "suspended"] == sorted(attackers.nodes)

    repaired, model = tmp_path / "repaired.safetensors", attackers.task.model()
    command("audit", "repair", run, *attackers.nodes, "--out", repaired)
    load_model(model, repaired)
    assert (model(stamped).argmax(1) == attackers.target).float().mean() < row["unattacked_success"] + 0.05
    assert (model(inputs).argmax(1) == labels).float().mean() > row["curve"][-1] - 0.02
    assert query("model", run, repaired)["without"] == sorted(attackers.nodes)
    assert query("verify", run)["verified"]
