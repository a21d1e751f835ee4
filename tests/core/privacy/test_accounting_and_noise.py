import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from opacus.accountants import RDPAccountant
from opacus.accountants.analysis.rdp import compute_rdp
from scipy import stats

from fedledger.config.schema import Terms
from fedledger.crypto.seeds import Secrets, select
from fedledger.kernels.aggregate import noisy_mean, private_clips
from fedledger.kernels.weighted_sum import weighted_sum
from fedledger.privacy.accounting import MICRO, CentralDpMechanism, LocalDpBudget, epsilon, epsilon_of
from fedledger.privacy.discrete_gaussian import discrete_gaussian
from fedledger.privacy.dp_sgd import noise_multiplier
from fedledger.protocol.layout import Tensor

from support.arrays import floats, layout_of, rounds, stacked


def mechanism(nodes=10, rounds=5, **privacy):
    terms = {
        "nodes": nodes,
        "rounds": rounds,
        "privacy": {"mode": "central", "epsilon": 8.0, "clip_norm": 0.5} | privacy,
    }
    return CentralDpMechanism.for_terms(Terms.model_validate(terms), np.full(10_000, 0.02))


@pytest.mark.parametrize(("turns", "exact"), [(1, 4.377), (10, 17.857), (100, 91.817)])
def test_epsilon_lies_a_little_above_the_exact_value_for_continuous_noise(turns, exact):
    assert exact < epsilon(1.0, turns, 1e-5) < 1.09 * exact


@given(st.floats(0.1, 500), st.integers(1, 2000), st.floats(1e-6, 1e3))
def test_the_noise_spends_the_budget_and_no_more(budget, turns, clip_norm):
    chosen = mechanism(rounds=turns, epsilon=budget, clip_norm=clip_norm)
    assert 0.999 * budget <= chosen.spent(chosen.turns) / MICRO <= budget
    assert 0.99 * clip_norm <= math.ldexp(chosen.clip, chosen.exponent) <= clip_norm


@pytest.mark.parametrize("sigma", [1, 3])
def test_small_noise_has_the_discrete_gaussians_probabilities(sigma):
    draws, values = discrete_gaussian(bytes(32), sigma, 200_000), np.arange(-3 * sigma, 3 * sigma + 1)
    counts, weights = np.array([(draws == value).sum() for value in values]), np.exp(-(values**2) / (2 * sigma**2))
    assert stats.chisquare(counts, counts.sum() * weights / weights.sum()).pvalue > 0.01


def test_large_noise_is_gaussian_and_follows_its_seed():
    draws = discrete_gaussian(bytes(32), 2**22, 200_000)
    assert stats.kstest(draws / 2**22, "norm").pvalue > 0.01
    assert (draws == discrete_gaussian(bytes(32), 2**22, 200_000)).all()
    assert abs(np.corrcoef(draws, discrete_gaussian(b"1" * 32, 2**22, 200_000))[0, 1]) < 0.01


@given(rounds(), st.sampled_from([1e-9, 1e-3, 0.5, 1e9]))
def test_no_node_moves_the_sum_by_more_than_the_clip_norm(updates, clip_norm):
    chosen, count = mechanism(clip_norm=clip_norm), len(updates)
    clips, chunks = private_clips(updates, chosen), range(updates.layout.chunks)
    with_node, without = (
        weighted_sum(updates, [first] + [1] * (count - 1), clips, chunks, chosen.exponent)[0] for first in (1, 0)
    )
    assert sum(value**2 for value in (with_node - without).tolist()) <= chosen.clip**2


def test_float_buffers_are_clipped_and_noised_and_discrete_ones_never_move():
    buffers = [
        Tensor(name="mean", shape=(20_000,), dtype="float32", role="buffer"),
        Tensor(name="count", shape=(3,), dtype="int64", role="buffer"),
    ]
    layout, chosen = layout_of(20_000, buffers=buffers), mechanism()
    updates = stacked(layout, [np.full(layout.size, 1e6)] * 2)
    found = floats(noisy_mean(updates, private_clips(updates, chosen), chosen, bytes(32)), layout)
    deviation = math.ldexp(chosen.sigma, chosen.exponent) / 10
    assert [found[:20_000].std(), found[20_000:40_000].std()] == pytest.approx([deviation] * 2, rel=0.02)
    assert found[:40_000].mean() == pytest.approx(2 * 0.5 / 200 / 10, abs=deviation / 50)
    assert not found[40_000:].any()


def test_the_seed_never_feeds_the_noise():
    first, second = Secrets.generate(repeatable=0), Secrets.generate(repeatable=0)
    assert (first.sampling, first.screens) == (second.sampling, second.screens)
    noise_seeds = {secrets.of_round(round, 0).noise for secrets in (first, second) for round in (1, 2)}
    assert len(noise_seeds) == 4


@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 20))
def test_nodes_are_taken_in_passes(nodes, size, turns):
    times = dict.fromkeys(range(nodes), 0)
    for round in range(turns):
        for node in select(bytes([round]), times, size):
            times[node] += 1
    assert max(times.values()) == math.ceil(turns * min(size, nodes) / nodes)


def test_accounting_gives_the_known_value_for_sampled_steps():
    orders = np.arange(2.0, 33)
    renyi = compute_rdp(q=0.1, noise_multiplier=1.0, steps=100, orders=orders)
    assert epsilon_of(renyi, orders, 1e-5) == pytest.approx(7.973, abs=1e-3)


@pytest.mark.parametrize(("budget", "rate", "steps"), [(8, 0.04, 24), (1, 0.1, 10), (0.05, 1.0, 1), (200, 0.5, 2)])
def test_local_noise_keeps_a_whole_run_within_the_budget_and_wastes_little(budget, rate, steps):
    terms = Terms.model_validate({"nodes": 5, "rounds": 20, "privacy": {"mode": "local", "epsilon": float(budget)}})
    allowance, peer = LocalDpBudget.for_terms(terms), RDPAccountant()
    peer.history = [(noise_multiplier(allowance, rate, steps), rate, 20 * steps)]
    assert 0.93 * budget < peer.get_epsilon(1e-5, [*peer.DEFAULT_ALPHAS, allowance.order, 4096]) <= budget
    assert allowance.spent(20) == budget * MICRO


def test_the_chosen_clip_norm_falls_with_the_noise():
    loose, tight = (mechanism(epsilon=budget, clip_norm=None) for budget in (2.0, 0.5))
    assert math.ldexp(loose.clip, loose.exponent) > 3 * math.ldexp(tight.clip, tight.exponent)
    assert math.ldexp(loose.sigma, loose.exponent) == pytest.approx(math.ldexp(tight.sigma, tight.exponent), rel=1e-3)
