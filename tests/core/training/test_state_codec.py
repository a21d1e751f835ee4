"""What `node.state` can hold, and that it comes back as it was."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedledger.errors import BadInput, Malformed
from fedledger.training.state_codec import decode_state, encode_state

KEYS = st.none() | st.integers() | st.text() | st.tuples(st.integers(), st.text())
VALUES = st.recursive(
    KEYS | st.booleans() | st.floats(allow_nan=False) | st.binary(),
    lambda parts: st.lists(parts) | st.lists(parts).map(tuple) | st.dictionaries(KEYS, parts),
    max_leaves=12,
)


def again(value):
    return decode_state(encode_state(value, "node.state"))


@given(VALUES)
def test_plain_values_come_back_with_their_types_and_order(value):
    assert repr(again(value)) == repr(value)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(3),
        torch.empty(0, 2),
        torch.tensor([True, False]),
        torch.tensor([float("nan"), float("inf")]),
        torch.arange(6.0).bfloat16().view(2, 3).T,
        torch.ones(1).expand(4),
        torch.tensor([1 + 2j], dtype=torch.complex128).conj(),
        torch.nn.Parameter(torch.ones(2)),
    ],
    ids=str,
)
def test_a_tensor_comes_back_with_its_type_and_shape_even_if_it_is_kept_twice(tensor):
    for copy in again([tensor, tensor]):
        torch.testing.assert_close(copy, tensor, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("value", [np.arange(6, dtype=np.uint32).reshape(2, 3).T, np.float32(0.5), np.float64(2)])
def test_numpy_values_come_back_as_they_were(value):
    assert repr(again(value)) == repr(value)


def test_an_optimisers_state_dict_can_be_loaded_again():
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    first, second = torch.optim.Adam([weight]), torch.optim.Adam([weight])
    first.step()
    second.load_state_dict(again(first.state_dict()))
    assert second.state[weight]["exp_avg"].equal(first.state[weight]["exp_avg"])


@pytest.mark.parametrize(
    "value", [torch.nn.Linear(1, 1), {1}, defaultdict(list), np.array(["a"]), torch.eye(2).to_sparse()]
)
def test_what_would_not_come_back_is_refused_by_its_place(value):
    with pytest.raises(BadInput, match=r"node.state\['mine'\]\[0\] is a"):
        encode_state({"mine": [value]}, "node.state")


def test_a_state_that_contains_itself_is_refused():
    state = {}
    state["itself"] = state
    with pytest.raises(BadInput, match="contains itself"):
        encode_state(state, "node.state")


def test_a_file_that_was_cut_short_is_called_damaged():
    with pytest.raises(Malformed, match="damaged"):
        decode_state(encode_state({"weights": torch.ones(9)}, "node.state")[:-1])
