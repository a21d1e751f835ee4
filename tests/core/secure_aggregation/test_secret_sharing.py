"""Known answers for Shamir's secret sharing, which the library `shamirs` does for us."""

from itertools import combinations

import pytest

from fedledger.crypto.eip712 import Domain
from fedledger.secure_aggregation import masks
from fedledger.secure_aggregation.graph import SecAggGraph

ADDRESS = "0x" + "11" * 20
PRIME = 2**256 - 189
# Four nodes, any three of which open a secret.
GRAPH = SecAggGraph(Domain(1, ADDRESS), 1, dict.fromkeys(range(4), ADDRESS), b"seed", 4)
# Worked by hand: a secret, the polynomial's other coefficients, and its values at 1 to 4 modulo the prime.
KNOWN = {
    "small": (1234, [166, 94], [1494, 1942, 2578, 3402]),
    "wrapping": (5, [PRIME - 7, 1], [PRIME - 1, PRIME - 5, PRIME - 7, PRIME - 7]),
}


def as_shares(values):
    return {node: value.to_bytes(32) for node, value in enumerate(values)}


@pytest.mark.parametrize(("secret", "coefficients", "values"), KNOWN.values(), ids=KNOWN)
def test_shares_are_the_values_of_a_polynomial_drawn_from_the_whole_field(monkeypatch, secret, coefficients, values):
    drawn, bounds = iter(coefficients), []
    monkeypatch.setattr("secrets.randbelow", lambda bound: bounds.append(bound) or next(drawn))
    assert masks.split(secret.to_bytes(32), GRAPH, 0) == as_shares(values)
    assert bounds == [PRIME, PRIME]


@pytest.mark.parametrize("holders", list(combinations(range(4), 3)))
@pytest.mark.parametrize("name", KNOWN)
def test_any_threshold_of_known_shares_gives_the_secret(name, holders):
    secret, _, values = KNOWN[name]
    shares = {node: as_shares(values)[node] for node in holders}
    assert masks.combine(shares, GRAPH, 0) == secret.to_bytes(32)


def test_one_share_too_few_gives_another_value():
    assert masks.combine(as_shares([1494, 1942]), GRAPH, 0) == (1046).to_bytes(32)


def test_two_splits_of_one_secret_have_no_share_in_common():
    first, second = (masks.split(bytes(32), GRAPH, 0) for _ in range(2))
    assert set(first.values()).isdisjoint(second.values())
