"""Which keys an amendment may change, and what state outlives one."""

import datetime

import pytest

from fedledger.config.schema import Terms
from fedledger.protocol.amendment import carried_over, changed_keys, encode_terms, forbidden_changes, only_adds_rounds
from fedledger.protocol.document import sha256

PRIVACY = {"mode": "local", "epsilon": 8.0}


def terms(*names, **changes):
    sites = [{"name": name} for name in names or ("north", "south", "east")]
    return Terms.model_validate({"sites": sites, "rounds": 5} | changes)


def forbidden_keys(before, after, private=False):
    return [line.partition(":")[0] for line in forbidden_changes(before, after, private)]


def test_the_rate_the_rule_the_rounds_and_the_sites_may_change():
    after = terms(
        *("north", "south", "east", "west"),
        rounds=9,
        training={"learning_rate": 0.1},
        aggregation={"rule": "median"},
        money={"rewards": 2.0},
        params={"width": 3},
        stopping={"patience": 2},
    )
    assert forbidden_keys(terms(), after) == []


@pytest.mark.parametrize(
    ("after", "key"),
    [
        (terms(money={"stake": 2.0}), "money.stake"),
        (terms(money={"wait_seconds": 10**9}), "money.wait_seconds"),
        (terms(money={"rewards": 0.5}), "money.rewards"),
        (terms(aggregation={"hiding": "masking"}), "aggregation.hiding"),
        (terms(privacy=PRIVACY), "privacy.mode"),
        (terms(open_registration=True), "open_registration"),
        (terms("south", "north", "east"), "sites"),
        (terms("north", "south"), "sites"),
    ],
)
def test_money_privacy_and_the_places_of_sites_may_not(after, key):
    assert key in forbidden_keys(terms(), after)


@pytest.mark.parametrize(
    ("after", "key"),
    [
        (terms(privacy=PRIVACY, rounds=6), "rounds"),
        (terms(privacy=PRIVACY, nodes_per_round=2), "nodes_per_round"),
        (terms("north", "south", "east", "west", privacy=PRIVACY), "nodes"),
        (terms(privacy=PRIVACY | {"epsilon": 9.0}), "privacy.epsilon"),
        (terms(), "privacy.mode"),
    ],
)
def test_nothing_that_set_a_privacy_budget_may_change(after, key):
    assert key in forbidden_keys(terms(privacy=PRIVACY), after, private=True)


def test_only_more_rounds_and_rewards_count_as_adding_rounds():
    assert only_adds_rounds(terms(), terms(rounds=6, money={"rewards": 2.0}))
    assert not only_adds_rounds(terms(), terms(rounds=4))
    assert not only_adds_rounds(terms(), terms(rounds=6, deadline_seconds=10**9))


def test_stored_terms_have_the_hash_on_chain_and_read_back_the_same():
    own = terms(params={"since": datetime.date(2024, 1, 1), "a": {"b": 1.0}}, aggregation={"rule": "median"})
    stored = Terms.decode(encode_terms(own))
    assert sha256(encode_terms(own)) == own.hash == stored.hash
    assert changed_keys(own, stored) == []


def test_a_method_whose_settings_change_starts_afresh_and_the_others_go_on():
    before, after = (terms(aggregation={"optimizer": name}) for name in ("momentum", "adam"))
    assert list(carried_over({"optimizer|speed": 1, "sybil|sums": 2}, before, after)) == ["sybil|sums"]
