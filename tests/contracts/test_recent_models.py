"""The models that a party keeps."""

import weakref

import numpy as np

from fedledger.contracts.recent_models import RecentModels

LARGE = 10**7


def reads_for(rounds, model_hash="a"):
    models, reads = RecentModels(LARGE), []
    for round in rounds:
        models.get(round, model_hash, lambda round=round: reads.append(round) or {})
    return reads


def test_a_party_that_looks_back_soon_reads_each_model_once():
    looking_back = [earlier for round in range(20) for earlier in range(max(0, round - 4), round + 1)]
    assert reads_for(looking_back)[-14:] == list(range(6, 20))


def test_another_hash_for_a_round_is_another_model():
    models = RecentModels(10)
    models.get(1, "a", lambda: {"first": 1})
    assert models.get(1, "b", lambda: {"second": 2}) == {"second": 2}


def test_the_oldest_model_is_freed_before_the_next_is_read():
    models = RecentModels(LARGE)
    first = weakref.ref(models.get(1, "a", lambda: {"weight": np.ones(3)})["weight"])
    assert models.get(2, "b", lambda: {"first is free": first() is None})["first is free"]
