"""The lab's systems, each against its control, and each noise against its distribution."""

import json
from statistics import median_low

import numpy as np
import pytest
from scipy import special, stats
from sklearn.linear_model import LogisticRegression

from fedledger.config.schema import Config
from fedledger.crypto.csprng import Csprng
from fedledger.errors import Failure
from fedledger.lab import run_grid
from fedledger.lab.in_memory import InMemoryFederation
from fedledger.lab.systems import SYSTEMS, system
from fedledger.lab.systems.draw_and_discard import DrawAndDiscard, laplace_noise
from fedledger.lab.systems.perturbation import (
    InputPerturbation,
    ObjectivePerturbation,
    OutputPerturbation,
    minimise,
    randomised_response,
    spherical_noise,
    unit_rows,
)
from fedledger.lab.systems.random_mask import RandomlyMaskedFederation
from fedledger.lab.systems.secure_jobs import run_job
from fedledger.protocol.layout import parameters_of
from fedledger.training.task import Task

from support.lab import TRAINING
from support.projects import DIGITS, command, project

# Two classes, which four hidden factors decide. Each half of the columns shows the factors, with its own noise.
TABLE = """
import torch
from torch import nn
from torch.utils.data import TensorDataset

factors = torch.randn(8000, 4)
rows = torch.cat([factors @ torch.randn(4, 20) + noise * torch.randn(8000, 20) for noise in (0.3, 1.0)], 1) / 2
labels = (factors.sum(1) + 2 * torch.randn(8000) > 0).long()

def model(): return nn.Linear(40, 2)
def dataset(node): return TensorDataset(rows[3000 + node.index :: node.count], labels[3000 + node.index :: node.count])
def test_dataset(): return TensorDataset(rows[:3000], labels[:3000])
"""


def first_rows(folder, settings, *task):
    """Each system's first measure."""
    if task:
        plan = project(folder, settings, *task)
    else:
        plan = folder / "plan.toml"
        plan.write_text(f'data = "digits"\n{settings}')
    return {row["system"]: row for row in reversed(run_grid(plan, folder / "out"))}


@pytest.fixture
def stream():
    return Csprng(bytes(32))


@pytest.fixture
def problem():
    random = np.random.default_rng(0)
    rows = unit_rows(random.standard_normal((200, 3)))
    return rows, np.where(rows[:, 0] + 0.5 * random.standard_normal(200) > 0, 1.0, -1.0)


def test_spherical_noise_has_a_gamma_length_and_any_direction(stream):
    noise = spherical_noise(stream, 5000, 3, rate=0.5)
    lengths = np.linalg.norm(noise, axis=1)
    assert stats.kstest(lengths, stats.gamma(3, scale=2).cdf).pvalue > 0.001
    # On a sphere in three dimensions, each coordinate is uniform.
    assert stats.kstest(noise[:, 0] / lengths, stats.uniform(-1, 2).cdf).pvalue > 0.001


def test_laplace_noise_has_its_distribution(stream):
    assert stats.kstest(laplace_noise(stream, (50, 100), 0.3).ravel(), stats.laplace(scale=0.3).cdf).pvalue > 0.001


def test_randomised_response_favours_the_true_label_by_its_epsilon(stream):
    counts = np.bincount(randomised_response(stream, np.full(20_000, 2), 4, 1.0))
    odds = np.array([1, 1, np.e, 1])
    assert stats.chisquare(counts, 20_000 * odds / odds.sum()).pvalue > 0.001


def test_the_minimiser_is_that_of_scikit_learn(problem):
    reference = LogisticRegression(C=1 / (200 * 0.01), fit_intercept=False, tol=1e-10).fit(*problem)
    assert minimise(*problem, 0.01) == pytest.approx(reference.coef_[0], abs=1e-5)


def test_output_perturbation_adds_the_noise_that_the_sensitivity_needs(problem, stream):
    plain, method = minimise(*problem, 0.01), OutputPerturbation(penalty=0.01)
    lengths = [np.linalg.norm(method.fit_binary(*problem, 2.0, stream) - plain) for _ in range(300)]
    assert stats.kstest(lengths, stats.gamma(4, scale=2 / (200 * 0.01 * 2.0)).cdf).pvalue > 0.001


@pytest.mark.parametrize(
    ("asked", "used", "left"), [(0.01, 0.01, 1 - 2 * np.log(1.125)), (1e-5, 0.25 / (200 * np.expm1(0.25)), 0.5)]
)
def test_objective_perturbation_tilts_the_loss_by_the_papers_noise(problem, stream, asked, used, left):
    (rows, signs), lengths = problem, []
    for _ in range(300):
        weights = ObjectivePerturbation(penalty=asked).fit_binary(rows, signs, 1.0, stream)
        # At the minimum, the noise balances the rest of the gradient.
        gradient = -(signs * special.expit(-signs * (rows @ weights))) @ rows + 200 * used * weights
        lengths.append(np.linalg.norm(gradient))
    assert stats.kstest(lengths, stats.gamma(4, scale=2 / left).cdf).pvalue > 0.001


def test_input_perturbation_spends_half_of_epsilon_on_a_row_that_can_move_by_two(problem, stream, monkeypatch):
    (rows, signs), seen = problem, []
    monkeypatch.setattr(InputPerturbation, "fit_binary", lambda _, noisy, *rest: seen.append(noisy) or noisy[0])
    InputPerturbation(epsilon=2.0).fit(rows, (signs > 0).astype(int), 2, stream)
    assert stats.kstest(np.linalg.norm(seen[0] - rows, axis=1), stats.gamma(4, scale=2).cdf).pvalue > 0.001


def test_each_perturbation_nears_its_control_at_a_large_epsilon(tmp_path):
    systems = ", ".join(
        f'{{ use = "{kind}-perturbation", epsilon = 100.0 }}' for kind in ("input", "output", "objective")
    )
    rows = first_rows(tmp_path, f"nodes = 3\nrounds = 1\nsystems = [{systems}]", TABLE)
    assert len(rows) == 3
    for row in rows.values():
        assert row["control_result"] > 0.7
        assert row["result"] == pytest.approx(row["control_result"], abs=0.02)


def test_draw_and_discard_learns_nearly_as_well_as_without_noise(tmp_path):
    (row,) = first_rows(tmp_path, 'nodes = 3\nrounds = 10\nsystems = ["draw-and-discard"]', TABLE).values()
    assert row["control_result"] > 0.7
    assert row["result"] > 0.6
    assert row["epsilon"] == pytest.approx(2.77 * 82 * 10)


def test_the_spread_of_draw_and_discards_instances_does_not_grow(tmp_path):
    config = Config.load(project(tmp_path, "nodes = 2\nrounds = 4", TABLE))
    instances = DrawAndDiscard(instances=20, rate=1e-9).train(system.Testbed(lambda _: Task(config)), noise_scale=1.0)
    # In expectation it is half the instances times the noise's variance. Each alone would have drifted to 200.
    assert 5 < instances.var(0, ddof=1).mean() < 60


def test_a_random_mask_moves_its_share_and_changes_each_round(tmp_path):
    privacy = '[privacy]\nmode = "central"\nepsilon = 8.0'
    federation = RandomlyMaskedFederation(
        Task(Config.load(project(tmp_path, f"nodes = 2\nrounds = 2\n{privacy}"))), 0.1
    )
    start, updates = federation.start, {0: federation.update(0, 1, federation.datasets[0], federation.start)}
    first, second = (
        parameters_of(federation.layout, federation.next_model(updates, start, round))
        != parameters_of(federation.layout, start)
        for round in (1, 2)
    )
    assert first.mean() == pytest.approx(0.1, abs=0.002)
    assert (first & second).mean() == pytest.approx(0.01, abs=0.006)


def test_fed_smp_with_a_random_mask_learns_beside_the_dense_control(tmp_path):
    systems = 'systems = [{ use = "fed-smp-random", epsilon = 100.0 }]'
    (row,) = first_rows(tmp_path, f"nodes = 30\nrounds = 8\n{systems}{TRAINING}").values()
    assert row["control_result"] > 0.5
    assert row["result"] > 0.5


def test_the_mean_in_memory_is_the_mean_of_the_updates(tmp_path):
    federation = InMemoryFederation(Task(Config.load(project(tmp_path, "nodes = 3\nrounds = 1", DIGITS))))
    layout, start = federation.layout, federation.start
    changes = [
        federation.update(node, 1, data, start).parameters(layout) for node, data in enumerate(federation.datasets)
    ]
    moved = parameters_of(layout, federation.final_model()) - parameters_of(layout, start)
    assert moved == pytest.approx(np.mean(changes, 0), abs=1e-5)


def test_gossip_ends_near_the_central_mean_and_nodes_alone_do_not(tmp_path):
    systems = 'systems = ["gossip", { use = "gossip", neighbours = 0 }]'
    rows = first_rows(tmp_path, f"nodes = 10\nrounds = 15\n{systems}{TRAINING}")
    assert rows["gossip"]["result"] > rows["gossip"]["control_result"] - 0.02
    assert rows["gossip neighbours=0"]["result"] < rows["gossip"]["result"] - 0.03


def test_transfer_beats_training_on_the_overlap_alone(tmp_path):
    row = first_rows(tmp_path, 'nodes = 2\nrounds = 1\nsystems = ["transfer"]', TABLE)["transfer"]
    assert row["result"] > row["control_result"] + 0.02


def test_secure_jobs_equal_the_plain_results_and_the_command_shows_them(tmp_path):
    plan = project(tmp_path, 'nodes = 3\nrounds = 1\nsystems = ["secure-median", "secure-comparison"]', TABLE)
    assert "in the clear" in command("lab", "run", plan, "--out", tmp_path / "out").stdout
    median, comparison = json.loads((tmp_path / "out/table.json").read_text())
    assert median["result"] == median["control_result"]
    assert comparison["result"] == comparison["control_result"]


def test_a_secure_median_takes_ties_extremes_and_a_party_with_no_rows():
    inputs = [[-(2**46), -7, -7], [], [2**46, 5], [-3]]
    assert run_job("median", inputs) == median_low(value for own in inputs for value in own)


def test_a_party_that_fails_ends_the_job():
    with pytest.raises(Failure, match="a party of a secure job failed"):
        run_job("highest", [[1], [], [3]])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ('systems = ["gosip"]', "did you mean gossip"),
        ('systems = ["secure-median"]', "takes 3 to 10 parties"),
        ('systems = [{ use = "transfer", overlap = 9000 }]', "lower overlap"),
        ('systems = ["gossip"]\n[aggregation]\nrule = "median"', "aggregation: remove it"),
    ],
)
def test_a_bad_plan_is_refused_with_its_cause(tmp_path, settings, words):
    plan = project(tmp_path, f"nodes = 2\nrounds = 1\n{settings}", TABLE)
    assert words in command("lab", "run", plan, status=2).stderr


def test_every_system_is_listed_with_its_paper():
    listed = {row["name"]: row["about"] for row in json.loads(command("lab", "list", "--json").stdout)}
    assert [name for name in SYSTEMS if not listed[name].endswith(").")] == []
