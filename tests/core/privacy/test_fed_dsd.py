"""FedDSD's shadow data and shadow model."""

import numpy as np
import pytest
import torch

from fedledger.config.schema import Config, Training
from fedledger.errors import BadInput
from fedledger.lab import run_leakage
from fedledger.lab.leakage.simulator import VICTIM, LeakageSimulator
from fedledger.privacy.leakage_defences.fed_dsd import FedDsd
from fedledger.protocol.layout import parameters_of
from fedledger.training.local_loop import rate_share
from fedledger.training.task import Task

from support.projects import DIGITS, project

CONVOLUTIONAL = """
images = images.view(-1, 1, 8, 8)
def model():
    net = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Sigmoid(), nn.Flatten(), nn.Linear(256, 10))
    for parameter in net.parameters():
        nn.init.uniform_(parameter, -0.5, 0.5)
    return net
"""


@pytest.fixture
def simulator(tmp_path):
    return LeakageSimulator(Task(Config.load(project(tmp_path, "nodes = 2\nrounds = 1", DIGITS, CONVOLUTIONAL))))


def offset_at(simulator, node):
    defence, examples = FedDsd(steps=1), torch.utils.data.TensorDataset(*simulator.examples(node))
    shadow = defence.weights(simulator.layout, defence.data(simulator.task, examples), simulator.start)
    return parameters_of(simulator.layout, shadow) - parameters_of(simulator.layout, simulator.start)


def test_the_shadow_model_lies_at_its_offset_from_the_global_one(simulator):
    norm = np.linalg.norm(parameters_of(simulator.layout, simulator.start))
    assert np.linalg.norm(offset_at(simulator, 0)) == pytest.approx(0.2 * norm, rel=0.05)


def test_a_node_finds_its_own_offset_again_and_not_that_of_another(simulator):
    own = offset_at(simulator, 0)
    assert np.array_equal(own, offset_at(simulator, 0))
    assert abs(np.corrcoef(own, offset_at(simulator, 1))[0, 1]) < 0.1


def test_the_shadow_model_blurs_what_dlg_rebuilds_from_shadow_data_alone(tmp_path):
    plan = """
    nodes = 2
    rounds = 1
    attacks = [{ use = "idlg", images = 3, steps = 5, adaptive = false }]
    defences = [{ use = "feddsd", steps = 100, offset = 0.0 }, { use = "feddsd", steps = 100 }]
    """
    _, data_alone, whole = run_leakage(project(tmp_path, plan, DIGITS, CONVOLUTIONAL), tmp_path / "out", workers=1)
    assert data_alone["psnr"] > 20
    assert whole["psnr"] < data_alone["psnr"] - 5


def test_images_from_noise_show_their_class_and_not_their_original(simulator):
    images, labels = simulator.examples(VICTIM)
    shadows = FedDsd(generator="noise").data(simulator.task, torch.utils.data.TensorDataset(images, labels)).tensors[0]
    means = torch.stack([images[labels == label].mean(0) for label in range(10)])
    assert (torch.cdist(shadows.flatten(1), means.flatten(1)).argmin(1) == labels).float().mean() > 0.8
    assert (shadows - images).square().mean() > (means[labels] - images).square().mean()


def test_drawing_from_noise_needs_classes(simulator):
    examples = torch.utils.data.TensorDataset(torch.rand(8, 1, 8, 8), torch.rand(8))
    with pytest.raises(BadInput, match="only for classes"):
        FedDsd(generator="noise").data(simulator.task, examples)


def test_the_papers_schedule_halves_the_rate_every_ten_rounds():
    assert [rate_share(Training(schedule="step"), round, 30) for round in (1, 10, 11, 21)] == [1, 1, 0.5, 0.25]
