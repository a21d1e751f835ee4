"""When the run's `model.safetensors` is written."""

from types import SimpleNamespace

import pytest

from fedledger.aggregator import latest_model


class Federation:
    """Stands in for the store, the ledger and the folder. A model's file is its round's number."""

    model, finished = "model.safetensors", False

    def __init__(self, folder):
        self.exported_model = folder / "model.json"
        self.ledger, self.written = self, []
        store = SimpleNamespace(ledger=self, model_file=self.model_file, exported_model=lambda round: None)
        self.file = latest_model.LatestModelFile(store, self)

    def reach(self, *rounds, at_once=False):
        self.line, self.tip = [SimpleNamespace(number=number) for number in rounds], rounds[-1]
        self.file.update(at_once)

    def model_hash(self, round):
        return str(round)

    def model_file(self, round):
        return bytes([round])

    def write(self, path, data):
        self.written.append(data[0])


@pytest.fixture
def large(monkeypatch, tmp_path):
    monkeypatch.setattr(latest_model, "_LARGE_BYTES", 0)
    federation = Federation(tmp_path)
    federation.reach(1)
    federation.reach(1, 2)
    return federation


def test_an_ordinary_model_is_written_once_for_each_round(tmp_path):
    federation = Federation(tmp_path)
    for rounds in ([1], [1], [1, 2]):
        federation.reach(*rounds)
    assert federation.written == [1, 2]


def test_a_very_large_model_waits_until_the_run_finishes(large):
    assert large.written == [1]
    large.finished = True
    large.reach(1, 2, 3)
    assert large.written == [1, 3]


def test_a_very_large_model_is_written_when_the_run_halts(large):
    large.reach(1, 2, at_once=True)
    assert large.written == [1, 2]


def test_a_very_large_model_of_an_overturned_round_is_replaced_at_once(large):
    large.reach(3)
    assert large.written == [1, 3]
