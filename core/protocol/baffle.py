"""The nodes' review of each model."""

import math
import warnings
from statistics import fmean

import numpy as np
from pydantic import Field

from fedledger.config.methods import Section
from fedledger.config.schema import Terms
from fedledger.errors import BadInput
from fedledger.protocol.layout import Array

# A poll's votes travel in its creation code, which chains limit to 48 KiB.
_MOST_VOTES = 300


class Baffle(Section):
    """BaFFLe: nodes vote out a model whose errors on their own data changed unusually (after Andreina 2021)."""

    lookback: int = Field(default=20, ge=8, le=100, description="use a number of accepted rounds, from 8 to 100")
    quorum: float = Field(default=0.5, gt=0, le=1, description="use the share of a round's nodes that rejects, up to 1")
    margin: float = Field(default=1.25, ge=1, description="use a multiple of the usual outlier factor, 1 or more")

    def suspicious(self, rates: Array) -> bool:
        """Whether the last change in error rates is an outlier.

        `rates` has a row for each of `lookback + 1` accepted models, oldest first, and then the new one's.
        """
        from sklearn.neighbors import LocalOutlierFactor

        changes, window = np.diff(rates, axis=0), math.ceil(3 * self.lookback / 4) - 1
        factor = LocalOutlierFactor(math.ceil(self.lookback / 2), novelty=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Duplicate values")
            *usual, new = (
                -factor.fit(changes[place - window : place]).score_samples(changes[place, None])[0]
                for place in range(window, len(changes))
            )
        return bool(new > self.margin * fmean(usual) + 1e-6)


REVIEWS = {"baffle": Baffle}


def review_of(terms: Terms) -> Baffle | None:
    """Builds the review that the terms name, if any, or raises `BadInput`."""
    if terms.aggregation.review is None:
        return None
    review = terms.aggregation.review.build(REVIEWS, "aggregation.review")
    if terms.rounds < review.lookback + 2:
        raise BadInput(
            f"aggregation.review: the first vote comes in round {review.lookback + 2}; add rounds, or lower lookback"
        )
    if terms.round_size > _MOST_VOTES:
        raise BadInput(f"aggregation.review: a poll holds at most {_MOST_VOTES} votes; lower nodes_per_round")
    return review
