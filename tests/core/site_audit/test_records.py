"""The salted root over a node's records."""

import random
import time
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset, TensorDataset

from fedledger.site_audit.records import CommittedStream, NotCommittable, commit_records, encoded

SALT = bytes(32)
VALUES = st.recursive(
    st.none() | st.integers(-2, 2) | st.text("a;1", max_size=3) | st.binary(max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=1), inner, max_size=2),
    max_leaves=6,
)


class Computed:
    def __init__(self, count, record):
        self.count, self.record = count, record

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.record(index)


def table(count=3000):
    return TensorDataset(torch.arange(count * 4.0).view(count, 4), torch.arange(count) % 3)


@given(VALUES, VALUES)
def test_different_records_never_give_the_same_bytes(first, second):
    assert (b"".join(encoded(first)) == b"".join(encoded(second))) == (first == second)


@pytest.mark.parametrize("row", [0, 1023, 1024, 2999])
def test_one_changed_label_changes_the_root(row):
    changed = table()
    changed.tensors[1][row] += 1
    assert commit_records(changed, SALT).root != commit_records(table(), SALT).root


def test_the_root_depends_on_the_salt():
    assert commit_records(table(), b"other").root != commit_records(table(), SALT).root


def test_the_root_depends_on_the_records_and_not_on_their_layout_in_memory():
    inputs, labels = table().tensors
    strided = TensorDataset(inputs.T.contiguous().T, labels)
    padded = Subset(TensorDataset(torch.cat([inputs, inputs]), torch.cat([labels, labels])), range(3000))
    assert commit_records(strided, SALT) == commit_records(padded, SALT) == commit_records(table(), SALT)


def test_random_augmentation_has_one_root_and_leaves_the_generators_as_they_were():
    augmented = Computed(20, lambda index: (torch.rand(3) + np.random.rand() + random.random(), index))
    first = commit_records(augmented, SALT)
    torch.manual_seed(5)
    expected = torch.rand(1)
    torch.manual_seed(5)
    assert commit_records(augmented, SALT) == first
    assert torch.rand(1) == expected


def test_a_million_records_are_committed_without_holding_them():
    rows = torch.zeros(1, 16).expand(1_000_000, 16)
    assert commit_records(TensorDataset(rows), SALT).count == 1_000_000
    tracemalloc.start()
    commit_records(Computed(20_000, lambda index: bytes(1000)), SALT)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


def test_a_stream_is_committed_as_it_is_read_once():
    streams = [CommittedStream.of(iter(range(0, 50 * step, step)), SALT) for step in (1, 1, 2)]
    assert list(streams[0]) == list(streams[1]) == list(range(50))
    assert len(list(streams[2])) == 50
    assert streams[0].commitment() == streams[1].commitment() != streams[2].commitment()
    assert streams[0].commitment().count == 50


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (lambda index: object(), "holds a object"),
        (lambda index: 1 / (index - 2), "record 2 raised ZeroDivisionError"),
        (lambda index: time.sleep(0.02), "would take over"),
    ],
)
def test_records_that_cannot_be_committed_give_the_reason(record, words):
    with pytest.raises(NotCommittable, match=words):
        commit_records(Computed(1000, record), SALT, seconds=0.5)
