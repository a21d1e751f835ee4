"""Attack-adaptive aggregation: attention that is trained on simulated attacks."""

from typing import ClassVar

import numpy as np

from fedledger.aggregator.rules.mean import Mean
from fedledger.aggregator.screens.learned.detector import simulated_clean_updates
from fedledger.aggregator.screens.reweighting import ReweightingScreen
from fedledger.aggregator.view import RoundView, generator, shuffled
from fedledger.protocol.layout import Array

_DIRECTIONS = 10


class Attention(ReweightingScreen, Mean):
    """Weighs updates by an attention network, trained on attacks that the server simulates (Wan and Chen 2021)."""

    needs_validation: ClassVar[bool] = True

    def weigh(self, view: RoundView) -> Array:
        """Gives each update its share of the attention, and no weight under a twentieth of an equal share."""
        from fedledger.aggregator.rules import attention_network

        layers = _layers(view)
        encoder = view.learned(lambda: attention_network.fit(*_simulated(view, layers), view.random_seed("fit")))
        found = attention_network.attend(encoder, _features([view.updates.at(places) for places in layers]))
        shares = view.settled("attention", found * len(found))
        kept: Array = shares / shares.max() * (shares > 0.05)
        return kept

    def fewest_nodes(self) -> int:
        """The nodes that a round needs: one for each singular direction in the features."""
        return _DIRECTIONS


def _layers(view: RoundView) -> list[Array]:
    """A sample of the places of each of the last few tensors."""
    spans = [places for tensor, places, _ in view.updates.layout.spans() if tensor.role == "parameter" and tensor.size]
    return [span.start + shuffled(view.sketch_key, span.start, span.stop - span.start)[:2048] for span in spans[-8:]]


def _features(layers: list[Array]) -> Array:
    """Each update's place along each layer's top singular directions, turned so that most lie on the plus side."""
    parts = []
    for rows in layers:
        sizes, directions = (part[..., : -_DIRECTIONS - 1 : -1] for part in np.linalg.eigh(rows @ rows.T))
        parts.append(directions * np.sqrt(np.maximum(sizes, 0)) * np.sign(np.cbrt(directions).sum(0)))
    features: Array = np.hstack(parts)
    return features / (np.median(np.linalg.norm(features, axis=1)) or 1)


def _simulated(view: RoundView, layers: list[Array]) -> tuple[Array, Array]:
    """The features of some attacked rounds, and which of their updates are honest."""
    random, count = generator(view.seed, "simulated"), min(len(view.updates), 24)
    clean = list(simulated_clean_updates(view, np.concatenate(layers), rounds=6, nodes=count))
    pool = np.concatenate(clean).reshape(6, count, -1)
    features, honest = [], []
    for _ in range(192):
        rows, hostile = pool[random.randint(len(pool))].copy(), random.randint(1 + 2 * count // 5)
        rows = rows[random.permutation(count)]
        noise = rows.std() * random.standard_normal(rows[:hostile].shape)
        # Flipped, against the mean, drowned in noise, and pulled one way together.
        attacks = (-rows[:hostile], -rows[hostile:].mean(0), noise, rows[:hostile] / 2 + noise[:1])
        rows[:hostile] = attacks[random.randint(len(attacks))] * 10 ** random.uniform(0, 1)
        features.append(_features(np.split(rows, np.cumsum(list(map(len, layers)))[:-1], axis=1)))
        honest.append(np.arange(count) >= hostile)
    return np.array(features), np.array(honest)
