"""The models that a party keeps."""

import weakref

import numpy as np

from fedledger.contracts.recent_models import RecentModels


def test_a_model_is_read_once_for_each_hash():
    models, reads = RecentModels(2), []
    for model_hash in ("a", "b", "a", "c", "a", "b"):
        models.get(1, model_hash, lambda model_hash=model_hash: reads.append(model_hash) or {})
    assert reads == ["a", "b", "c", "b"]


def test_the_oldest_model_is_freed_before_the_next_is_read():
    models = RecentModels(1)
    first = weakref.ref(models.get(1, "a", lambda: {"weight": np.ones(3)})["weight"])
    assert models.get(2, "b", lambda: {"first is free": first() is None})["first is free"]
