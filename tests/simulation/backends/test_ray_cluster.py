"""What Ray is asked for on a cluster with GPUs. A mock stands in for it."""

import sys
from unittest.mock import MagicMock

import pytest

from fedledger.errors import BadInput
from fedledger.simulation.backends.ray_cluster import Cluster


@pytest.fixture
def ray(monkeypatch):
    mock = MagicMock()
    mock.cluster_resources.return_value = {"CPU": 12.0, "GPU": 2.0}
    mock.nodes.return_value = [{"Alive": True, "Resources": {"CPU": 12.0, "GPU": 2.0}}]
    monkeypatch.setitem(sys.modules, "ray", mock)
    return mock


def options(ray, monkeypatch, share, device):
    monkeypatch.setenv("FEDLEDGER_DEVICE", device)
    cluster = Cluster("auto", share)
    with cluster.joined() as joined:
        cluster.remote(joined, print)
    return ray.remote.call_args.kwargs


def test_a_process_that_has_used_a_card_is_kept(ray, monkeypatch):
    assert options(ray, monkeypatch, 0.5, "")["max_calls"] == 0


def test_the_device_reaches_the_tasks(ray, monkeypatch):
    options(ray, monkeypatch, 0, "cpu")
    assert ray.init.call_args.kwargs["runtime_env"]["env_vars"]["FEDLEDGER_DEVICE"] == "cpu"


@pytest.mark.parametrize(
    ("share", "device", "asked"),
    [(0, "", 0.1666), (0, "cuda", 0.1666), (0, "cpu", 0), (0, "cuda:1", 0), (0.5, "", 0.5)],
)
def test_tasks_that_may_use_any_card_ask_for_a_share_of_one(ray, monkeypatch, share, device, asked):
    assert options(ray, monkeypatch, share, device)["num_gpus"] == asked


def test_a_cluster_without_cards_is_asked_for_none(ray, monkeypatch):
    ray.nodes.return_value = [{"Alive": True, "Resources": {"CPU": 12.0}}]
    assert options(ray, monkeypatch, 0, "")["num_gpus"] == 0


def test_a_share_is_refused_beside_a_named_card(ray, monkeypatch):
    with pytest.raises(BadInput, match="--device cuda:1 cannot go with it"):
        options(ray, monkeypatch, 0.5, "cuda:1")
