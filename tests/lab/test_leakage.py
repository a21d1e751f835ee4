"""The leakage lab on the digits. Each attack must work undefended before a defence means anything."""

import json

import pytest

from fedledger.config.schema import Config
from fedledger.lab import run_leakage
from fedledger.lab.leakage.simulator import VICTIM, LeakageSimulator
from fedledger.training.task import Task

from support.projects import DIGITS, VALIDATION, command, project

SMOOTH = """
images = images.view(-1, 1, 8, 8)
def model(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))
"""
CONVOLUTIONAL = """
def model():
    return nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 32), nn.ReLU(), nn.Linear(32, 10)
    )
"""
# Half of the labels are random, so the model can only learn them by heart.
OVERFITS = """
labels = torch.where(torch.rand(1797) < 0.5, torch.randint(10, (1797,)), labels)
def model(): return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
def dataset(node): return share(node.index, 7 if node.index == 0 else 60)
"""
LOCAL = '{ privacy = { mode = "local", epsilon = 1.0 } }'
CENTRAL = '{ privacy = { mode = "central", epsilon = 0.1 } }'
# The attacker has plain examples of every class. Each other node has three classes, and a pattern of its own on
# every image, as a scanner might leave.
OWN_STYLES = """
styles = torch.rand(10, 1, 8, 8).round()
def dataset(node):
    inputs, targets = share(node.index, node.count).tensors
    if node.index == 1:
        return TensorDataset(inputs, targets)
    own = (targets - node.index) % 10 < 3
    return TensorDataset(inputs[own].lerp(styles[node.index], 0.4), targets[own])
"""


def results(folder, settings, *task):
    rows = run_leakage(project(folder, f"nodes = 2\n{settings}", DIGITS, *task), folder / "out", workers=1)
    return {(row["attack"].split()[0], row["defence"].split()[0]): row for row in rows}


def test_single_images_are_rebuilt_unless_there_is_noise(tmp_path):
    attacks = ", ".join(
        f'{{ use = "{name}", images = 2, steps = {steps} }}'
        for name, steps in (("dlg", 8), ("idlg", 8), ("inverting-gradients", 200))
    )
    defences = f'[{{ use = "clip", norm = 0.001 }}, {LOCAL}, {{ privacy = {{ mode = "central", epsilon = 1.0 }} }}]'
    rows = results(tmp_path, f"rounds = 1\nattacks = [{attacks}]\ndefences = {defences}", SMOOTH)
    for (_, defence), row in rows.items():
        if defence in ("none", "clip"):
            assert row["psnr"] > 25
        else:
            assert row["psnr"] < row["guess_psnr"]
    assert (tmp_path / "out/sheet.png").read_bytes().startswith(b"\x89PNG")


def test_membership_shows_on_an_overfitted_model_and_not_under_local_privacy(tmp_path):
    shadowed = [f'{{ use = "{name}", shadows = 4 }}' for name in ("shadow-models", "lira")]
    attacks = ", ".join([*shadowed, '"loss-threshold", "white-box", "active-white-box"'])
    training = "[training]\nepochs = 8\nbatch_size = 50\nlearning_rate = 0.2\nmomentum = 0.9"
    rows = results(tmp_path, f"rounds = 6\nattacks = [{attacks}]\ndefences = []\n{training}", OVERFITS)
    assert [name for (name, _), row in rows.items() if row["auc_low"] <= 0.5] == []
    rows = results(tmp_path, f'rounds = 6\nattacks = ["loss-threshold"]\ndefences = [{LOCAL}]\n{training}', OVERFITS)
    assert rows["loss-threshold", "local"]["auc"] < 0.7 < rows["loss-threshold", "none"]["auc"]


def test_a_property_and_the_look_of_a_class_leak_unless_noise_drowns_the_update(tmp_path):
    attacks = 'attacks = [{ use = "property", batches = 40 }, "gan"]'
    control = f"defences = [{CENTRAL}]"
    rows = results(tmp_path, f"rounds = 8\n{attacks}\n{control}\n[training]\nlearning_rate = 0.2", SMOOTH)
    assert rows["property", "none"]["auc_low"] > 0.5
    assert rows["property", "central"]["auc"] < rows["property", "none"]["auc"]
    assert rows["gan", "none"]["likeness"] > 0.4
    assert rows["gan", "central"]["likeness"] < rows["gan", "none"]["likeness"]


def test_membership_shows_from_labels_alone_and_with_a_gan_but_not_under_local_privacy(tmp_path):
    attacks = 'attacks = ["label-only", { use = "gan-aided", steps = 100 }]'
    training = "[training]\nepochs = 8\nbatch_size = 50\nlearning_rate = 0.2\nmomentum = 0.9"
    rows = results(tmp_path, f"rounds = 6\n{attacks}\ndefences = [{LOCAL}]\n{training}", OVERFITS)
    for attack in ("label-only", "gan-aided"):
        assert rows[attack, "none"]["auc_low"] > 0.5
        assert rows[attack, "local"]["auc"] < rows[attack, "none"]["auc"]


def test_the_active_attacker_learns_more_of_a_property_than_the_passive_one(tmp_path):
    training = "[training]\nlearning_rate = 0.2\nbatch_size = 8"
    plan = f'rounds = 4\nattacks = ["property", "active-property"]\ndefences = []\n{training}'
    rows = results(tmp_path, plan, SMOOTH, CONVOLUTIONAL)
    assert rows["active-property", "none"]["auc"] > rows["property", "none"]["auc"] + 0.05


def test_model_inversion_draws_the_classes_unless_noise_drowns_the_model(tmp_path):
    plan = f'rounds = 8\nattacks = ["model-inversion"]\ndefences = [{CENTRAL}]\n[training]\nlearning_rate = 0.2'
    rows = results(tmp_path, plan, SMOOTH)
    assert rows["model-inversion", "none"]["likeness"] > 0.6
    assert rows["model-inversion", "central"]["likeness"] < 0.3


def test_the_servers_gan_finds_the_victims_style_and_masking_hides_it(tmp_path):
    plan = 'nodes = 10\nrounds = 1\nattacks = ["server-gan"]\ndefences = [{ hiding = "masking" }]'
    plain, masked = run_leakage(project(tmp_path, plan, DIGITS, SMOOTH, OWN_STYLES), tmp_path / "out", workers=1)
    assert plain["likeness"] > 0.5
    assert plain["psnr"] > plain["guess_psnr"] + 2
    assert masked["psnr"] < masked["guess_psnr"]


def test_under_fed_smp_a_member_sees_only_the_mask(tmp_path):
    privacy = '[privacy]\nmode = "central"\nepsilon = 8.0\nkept_share = 0.1'
    simulator = LeakageSimulator(
        Task(Config.load(project(tmp_path, f"nodes = 2\nrounds = 1\n{privacy}", DIGITS, VALIDATION)))
    )
    seen = simulator.observed(simulator.datasets[VICTIM], 1, simulator.start)
    assert (seen != 0).mean() == pytest.approx(0.1, abs=0.002)


def test_a_plain_config_serves_and_the_command_resumes(tmp_path):
    task = "def dataset(node): return share(node.index, 30)"
    config = project(tmp_path, 'nodes = 2\nrounds = 1\nattacks = ["loss-threshold"]', DIGITS, task)
    assert "compress" in command("lab", "leakage", config, "--workers", 1).stdout
    table = tmp_path / "federation-leakage/table.json"
    first = table.read_text()
    command("lab", "leakage", config)
    assert len(json.loads(first)) == 4
    assert table.read_text() == first


@pytest.mark.parametrize(
    ("settings", "words"), [('attacks = ["dgl"]', "did you mean dlg"), ('defences = ["blur"]', "no method 'blur'")]
)
def test_a_bad_plan_writes_nothing(tmp_path, settings, words):
    config = project(tmp_path, f"nodes = 2\nrounds = 1\n{settings}")
    assert words in command("lab", "leakage", config, "--out", tmp_path / "out", status=2).stderr
    assert not (tmp_path / "out").exists()
