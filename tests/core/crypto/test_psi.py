"""Private set intersection."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedledger.crypto.psi import PsiKey, matches
from fedledger.errors import Malformed

items = st.lists(st.binary(max_size=1), unique=True, max_size=30)


@given(items, items)
def test_the_matches_are_the_plain_intersection(ours, theirs):
    our_key, their_key = PsiKey(b"ours"), PsiKey(b"theirs")
    our_points, our_order = our_key.blind(ours)
    their_points, their_order = their_key.blind(theirs)
    found = matches(their_key.reblind(our_points), our_key.reblind(their_points))
    pairs = {(ours[our_order[own]], theirs[their_order[other]]) for own, other in found.items()}
    assert pairs == {(item, item) for item in set(ours) & set(theirs)}


def test_the_points_do_not_show_the_order_of_the_items():
    key = PsiKey(b"seed")
    assert key.blind([b"a", b"b", b"c"])[0] == key.blind([b"c", b"a", b"b"])[0]


def test_points_of_different_keys_do_not_match():
    assert not matches(PsiKey(b"one").blind([b"a"])[0], PsiKey(b"two").blind([b"a"])[0])


@pytest.mark.parametrize("points", [b"\xff" * 32, bytes(32), bytes(31)])
def test_bytes_that_are_no_points_are_refused(points):
    with pytest.raises(Malformed):
        PsiKey(b"seed").reblind(points)
