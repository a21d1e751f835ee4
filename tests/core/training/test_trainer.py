"""One node's turn, under local privacy and with each protection."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils.data import TensorDataset

from fedledger.config.schema import Config
from fedledger.privacy import dp_sgd
from fedledger.privacy.accounting import LocalDpBudget
from fedledger.training import state_dict
from fedledger.training.task import Task
from fedledger.training.trainer import Node, Trainer

from support.projects import DIGITS, LINEAR, project

LOCAL = '[privacy]\nmode = "local"\nepsilon = 8.0\nclip_norm = 0.5\n'
ONE_STEP = "[training]\nbatch_size = 1000\nlearning_rate = 1.0\n"
PICTURES = """
images = images.view(-1, 1, 8, 8)
def model(): return nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(144, 20), nn.Tanh(), nn.Linear(20, 10))
"""


class Turn:
    def __init__(self, folder, settings, *task):
        self.task = Task(Config.load(project(folder, f"nodes = 10\nrounds = 1\n{settings}", DIGITS, *task)))
        self.layout, self.weights, frozen = state_dict.split(self.task.model())
        self.trainer = Trainer(self.task, self.layout, frozen)

    def __call__(self, dataset=None):
        own = dataset or self.trainer.dataset(0, None, 1)[1]
        update = self.trainer.fit(Node(self.task, 0, None, 1), own, self.weights)
        return np.ldexp(update.values.astype(float), self.layout.spread(update.exponents))

    def tensor(self, change, name):
        return next(change[values].reshape(it.shape) for it, values, _ in self.layout.spans() if it.name == name)


MIXES_THE_BATCH = "def forward(model, batch): return model(batch[0] - batch[0].mean(0) / 2), batch[1]"
WEIGHS_BY_THE_BATCH = """
def loss(outputs, targets): return nn.functional.cross_entropy(outputs, targets, torch.arange(1.0, 11))
"""
FOLDS_THE_BATCH = """
def model(): return nn.Linear(8, 10)
def forward(model, batch): return model(batch[0].view(-1, 8)).view(-1, 8, 10).sum(1), batch[1]
"""
KEEPS_A_BUFFER = """
def model():
    net = nn.Linear(64, 10)
    net.register_buffer("seen", torch.zeros(64))
    return net

def forward(model, batch):
    outputs = model(batch[0] - model.seen)
    model.seen += batch[0].mean(0)
    return outputs, batch[1]
"""


@pytest.mark.parametrize("task", ["", PICTURES, MIXES_THE_BATCH, WEIGHS_BY_THE_BATCH, FOLDS_THE_BATCH, KEEPS_A_BUFFER])
@pytest.mark.parametrize("outlier", [-100.0, float("nan")])
def test_no_record_moves_a_step_by_more_than_its_clipped_gradient(tmp_path, monkeypatch, task, outlier):
    monkeypatch.setattr(dp_sgd, "noise_multiplier", lambda *_: 0.0)
    turn = Turn(tmp_path, ONE_STEP + LOCAL, task)
    inputs, labels = (part[:21].clone() for part in turn.task.module.share(0, 1).tensors)
    inputs[20] *= outlier
    with_it, without = (count * turn(TensorDataset(inputs[:count], labels[:count])) for count in (21, 20))
    assert np.linalg.norm(with_it - without) == pytest.approx(0.5 if outlier == -100 else 0, abs=2e-3)
    assert not with_it[turn.layout.parameter_size :].any()


def test_convolutions_share_a_pass(tmp_path, monkeypatch):
    alone, one_record = [], dp_sgd._Gradients._alone
    monkeypatch.setattr(dp_sgd._Gradients, "_alone", lambda *it: alone.append(it) or one_record(*it))
    Turn(tmp_path, ONE_STEP + LOCAL, PICTURES.replace("nn.Conv2d(1, 4, 3)", "nn.Conv2d(1, 2, 1), nn.Conv2d(2, 4, 3)"))()
    assert len(alone) == 5


def test_local_noise_is_gaussian_of_the_accounted_size_and_never_repeats(tmp_path):
    turn = Turn(tmp_path, ONE_STEP + LOCAL)
    deviation = 0.5 * dp_sgd.noise_multiplier(LocalDpBudget.for_terms(turn.task.terms), 1.0, 1) / 140
    noise = np.concatenate([turn() - turn() for _ in range(8)]) / 2**0.5
    assert noise.std() == pytest.approx(deviation, rel=0.025)
    assert stats.kstest(noise / deviation, "norm").pvalue > 1e-7


def test_batches_are_poisson_samples(tmp_path, monkeypatch):
    sizes, clipped_sums = [], dp_sgd._Gradients.clipped_sums
    monkeypatch.setattr(dp_sgd._Gradients, "clipped_sums", lambda *it: sizes.append(len(it[1])) or clipped_sums(*it))
    Turn(tmp_path, f"[training]\nbatch_size = 2\nepochs = 10\n{LOCAL}")()
    assert (len(sizes), min(sizes)) == (700, 0)
    assert (np.mean(sizes), np.var(sizes)) == pytest.approx((2, 2), abs=0.65)


def protected(folder, protections, *task):
    turn = Turn(folder, f"[training]\nbatch_size = 1000\nlearning_rate = 1.0\nprotections = [{protections}]", *task)
    return turn, turn(), Turn(folder, ONE_STEP, *task)()


def test_protections_compose_in_order(tmp_path):
    turn, change, plain = protected(tmp_path, '{ use = "compress", dropped = 0.75 }, { use = "clip", norm = 0.01 }')
    kept = change != 0
    assert (kept.mean(), np.linalg.norm(change)) == pytest.approx((0.25, 0.01), rel=0.01)
    assert np.corrcoef(change[kept], plain[kept])[0, 1] > 0.9999
    sizes, own = np.abs(turn.tensor(plain, "0.weight")), turn.tensor(kept, "0.weight")
    assert sizes[own].min() >= 0.99 * sizes[~own].max()


def test_noise_has_its_ratio_and_does_not_follow_the_seed(tmp_path):
    turn, change, plain = protected(tmp_path, '{ use = "noise", ratio = 2.0 }')
    assert np.linalg.norm(change - plain) == pytest.approx(2 * np.linalg.norm(plain), rel=0.06)
    assert abs(np.corrcoef(change - plain, turn() - plain)[0, 1]) < 0.1


def test_soteria_zeroes_columns_of_one_layer_alone(tmp_path):
    turn, change, plain = protected(tmp_path, '"soteria"', PICTURES)
    assert (~turn.tensor(change, "4.weight").any(0)).sum() == 12
    assert (turn.tensor(change, "2.weight") == turn.tensor(plain, "2.weight")).all()


def test_blur_holds_training_near_its_radius_and_lus_keeps_its_share(tmp_path):
    settings = '[training]\nepochs = 5\nlearning_rate = 0.3\nprotections = [{{ use = "blur-lus", radius = 0.2, {} }}]'
    free, held = (Turn(tmp_path, settings.format(f"pull = {pull}, dropped = 0.0"))() for pull in (0.0, 2.0))
    assert np.linalg.norm(held) < 0.4 < 1 < np.linalg.norm(free)
    assert np.mean(Turn(tmp_path, settings.format("dropped = 0.7"))() != 0) == pytest.approx(0.3, abs=0.01)


def test_feddsd_trains_on_other_images_with_the_same_labels(tmp_path):
    turn, change, plain = protected(tmp_path, '{ use = "feddsd", steps = 100, offset = 0.0 }', PICTURES)
    (shadows, labels), (real, true) = turn.trainer.dataset(0, None, 1)[1].tensors, turn.task.module.share(0, 10).tensors
    assert torch.equal(labels, true)
    assert 1e-5 < (shadows - real).square().mean() < 0.1 * real.var()
    assert 0.9 < np.corrcoef(change, plain)[0, 1] < 0.99999


KEEPS_STATE = """
class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        {0}

    def forward(self, inputs):
        {1}
        return super().forward(inputs) * {2}

def model():
    return Net()
"""


@pytest.mark.parametrize(
    "parts",
    [
        ("pass", "pass", "1"),
        ("self.calls = 0", "self.calls += 1", "self.calls"),
        ("self.seen = []", "self.seen.append(1)", "len(self.seen)"),
        ("self.seen = [0]", "self.seen[0] += 1", "self.seen[0]"),
        ("self.scale = torch.ones(1)", "self.scale += 1", "self.scale.item()"),
        ('self.register_buffer("calls", torch.ones(1), persistent=False)', "self.calls += 1", "self.calls.item()"),
    ],
)
def test_nothing_passes_from_one_turn_to_the_next(tmp_path, parts):
    task = Task(Config.load(project(tmp_path, "nodes = 2\nrounds = 1", LINEAR, KEEPS_STATE.format(*parts))))
    layout, weights, frozen = state_dict.split(task.model())
    trainer = Trainer(task, layout, frozen)
    first, _, again = (trainer.train(node, None, 1, weights).parameters(layout) for node in (0, 1, 0))
    assert first.tobytes() == again.tobytes()
