"""The catalogue's rules against their papers' formulas in plain floats, and on updates of any size."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings

from fedledger.aggregator.rules import RULES
from fedledger.aggregator.screens import SCREENS
from fedledger.aggregator.view import RoundView
from fedledger.kernels import threads
from fedledger.kernels.aggregate import weighted_mean
from fedledger.protocol.agreement import Policy
from fedledger.protocol.round_record import ONE, Kernel

from support.arrays import layout_of, rounds, stacked

HOSTILE = 2


def view_of(updates):
    model = {tensor.name: np.ones(tensor.shape, np.float32) for tensor in updates.layout.tensors}
    history = SimpleNamespace(parent=lambda _: 0, model=lambda _: model)
    return RoundView(1, updates, history, None, Policy(), b"seed", b"key")


def change(name, view, **named):
    rule = RULES[name](**named)
    plan = rule.plan(view.updates, [ONE] * len(view.updates), None)
    return rule.change(view, plan) if plan.kernel is Kernel.CUSTOM else weighted_mean(view.updates, plan)


def distances(rows):
    return np.linalg.norm(rows[:, None] - rows, axis=2)


def clipped(rows, limit):
    return rows * np.minimum(1, limit / np.linalg.norm(rows, axis=1, keepdims=True))


def bulyan(rows):
    pool, picked = list(rows), []
    while len(picked) < len(rows) - 2 * HOSTILE:
        nearest = np.sort(distances(np.array(pool)) ** 2)[:, 1 : 1 + max(1, len(pool) - HOSTILE - 2)]
        picked.append(pool.pop(nearest.sum(1).argmin()))
    order = np.abs(picked - np.median(picked, axis=0)).argsort(0)
    return np.take_along_axis(np.array(picked), order[: len(rows) - 4 * HOSTILE], 0).mean(0)


def geometric_median(rows):
    point = np.zeros(rows.shape[1])
    for _ in range(10):
        point = np.average(rows, 0, 1 / np.linalg.norm(rows - point, axis=1))
    return point


def centered_clipping(rows):
    centre = np.zeros(rows.shape[1])
    for _ in range(3):
        centre = centre + clipped(rows - centre, 20).mean(0)
    return centre


def mixing(rows):
    count = len(rows)
    rows = clipped(rows, np.sort(np.linalg.norm(rows, axis=1))[-1 - int(2 * HOSTILE / count * (count - HOSTILE))])
    return np.sort(rows[distances(rows).argsort()[:, : count - HOSTILE]].mean(1), 0)[HOSTILE:-HOSTILE].mean(0)


def robust_rate(rows):
    return np.where(np.abs(np.sign(rows).sum(0)) >= 4, 1, -1) * rows.mean(0)


def residual(rows):
    count, rows, scores = len(rows), rows.copy(), 0
    x = np.arange(count)
    leverage = 1 / count + (x - x.mean()) ** 2 / ((x - x.mean()) ** 2).sum()
    for column in rows.T:
        order = column.argsort()
        y = column[order]
        slope = np.median([np.median([(y[j] - y[i]) / (j - i) for j in x if j != i]) for i in x])
        line = np.median(y) + slope * (x - (count - 1) / 2)
        scale = 1.4826 * (1 + 5 / (count - 1)) * np.median(np.sort(np.abs(y - line))[1:]) + 1e-7
        trust = np.minimum(1, 2 * np.sqrt(2 / count * (1 - leverage)) * scale / (np.abs(y - line) + 1e-300))
        column[order] = np.where(trust < 0.1, line, y)
        scores = scores + trust[order.argsort()] * trust.std()
    return np.average(rows, 0, scores**2)


@pytest.mark.parametrize(
    ("name", "named", "formula"),
    [
        ("bulyan", {"hostile": HOSTILE}, bulyan),
        ("geometric-median", {}, geometric_median),
        ("centered-clipping", {"radius": 20.0, "steps": 3}, centered_clipping),
        ("nnm", {"hostile": HOSTILE}, mixing),
        ("weak-dp", {"bound": 30.0, "noise": 0.0}, lambda rows: clipped(rows, 30).mean(0)),
        ("robust-rate", {"threshold": 4}, robust_rate),
        ("residual", {}, residual),
    ],
)
@pytest.mark.parametrize(("count", "scale"), [(11, -3), (14, 1e9)])
def test_a_rule_is_its_formula_on_any_number_of_threads(name, named, formula, count, scale, monkeypatch):
    random = np.random.default_rng(count)
    rows = random.normal(size=(count, 1100)) * random.uniform(0.5, 2, (count, 1)) + random.normal(size=1100)
    rows[:HOSTILE] *= scale
    updates = stacked(layout_of(600, 500), rows)
    found, expected = change(name, view_of(updates), **named), formula(updates.floats.astype(np.float64))
    # Rounding may turn a near tie for the last of Bulyan's places.
    assert np.quantile(np.abs(found - expected), 0.995 if name == "bulyan" else 1) < 1e-3 * np.abs(expected).max()
    monkeypatch.setattr(threads, "_VALUES_PER_THREAD", 1)
    assert change(name, view_of(updates), **named).tobytes() == found.tobytes()


@pytest.mark.parametrize("name", [name for name, rule in RULES.items() if not rule.needs_validation])
@given(updates=rounds())
@settings(max_examples=20)
def test_a_rule_gives_a_finite_change_for_updates_of_any_size(name, updates):
    assert np.isfinite(change(name, view_of(updates))).all()


@pytest.mark.parametrize("screen", [RULES["dnc"], *(SCREENS[name] for name in ("flame", "sniper", "alignins"))])
@given(updates=rounds())
@settings(max_examples=20)
def test_a_screen_keeps_or_drops_updates_of_any_size(screen, updates):
    measurement = screen().measure(view_of(updates))
    assert bool(measurement.abstained) == (len(updates) < 3)
    assert set(measurement.scores.values()) <= {0, ONE}
