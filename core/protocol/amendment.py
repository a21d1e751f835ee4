"""What an amendment may change in a federation's terms, and the file that holds the amended terms."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import BaseModel

from fedledger.config.methods import Method
from fedledger.config.schema import Terms
from fedledger.protocol.layout import Weights

# Every other key is fixed for good, so a new key is fixed until it is listed here.
_AMENDABLE = (
    "nodes",
    "sites",
    "rounds",
    "nodes_per_round",
    "quorum",
    "deadline_seconds",
    "training.epochs",
    "training.batch_size",
    "training.learning_rate",
    "training.momentum",
    "training.schedule",
    "training.proximal",
    "training.mixed_precision",
    "training.protections",
    "training.cleansing",
    "training.ditto",
    "training.keep_optimizer",
    "training.evaluate_only",
    "aggregation.rule",
    "aggregation.screens",
    "aggregation.optimizer",
    "aggregation.review",
    "aggregation.examples_cap",
    "money.rewards",
    "params",
    "stopping",
    "trees.depth",
    "trees.learning_rate",
    "trees.l2",
    "trees.min_child_weight",
    "linear.l2",
)
# The noise, and each node's share of the budget, were set from these.
_FIXED_UNDER_PRIVACY = ("nodes", "rounds", "nodes_per_round")


class ChangedKey(NamedTuple):
    """One key of the config, as `table.key`, with its value before and after. None means that it is left out."""

    key: str
    before: Any
    after: Any


def terms_file(config_hash: str) -> str:
    """The store's name for the amended terms that have this hash."""
    return f"amendments/{config_hash.removeprefix('0x')}.json"


def encode_terms(terms: Terms) -> bytes:
    """Encodes terms so that their SHA-256 is `terms.hash`, which the chain holds."""
    return json.dumps(terms.model_dump(mode="json", exclude_defaults=True), sort_keys=True).encode()


def changed_keys(before: Terms, after: Terms) -> list[ChangedKey]:
    """The keys in which two sets of terms differ."""
    old, new = dict(_keys(before)), dict(_keys(after))
    return [ChangedKey(key, old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)]


def forbidden_changes(before: Terms, after: Terms, private: bool) -> Iterator[str]:
    """Yields each difference that no amendment may make, with the reason. `private` says that there is an epsilon."""
    for change in changed_keys(before, after):
        if not any(change.key == key or change.key.startswith(f"{key}.") for key in _AMENDABLE):
            yield f"{change.key}: it is fixed for the life of a federation"
        elif private and change.key in _FIXED_UNDER_PRIVACY:
            yield f"{change.key}: this run's noise was set for the agreed value, so another would break its epsilon"
    names = [site.name for site in before.sites]
    if [site.name for site in after.sites[: len(names)]] != names:
        yield "sites: keep every site in its place, even one that has left, and add new ones at the end"
    elif after.nodes < before.nodes:
        yield "nodes: a seat cannot be taken away; a node leaves with `fedledger withdraw`"
    elif after.nodes > before.nodes and before.table.split == "columns":
        yield "sites: split by columns, a new site would change the model's features"
    if after.money.rewards < before.money.rewards:
        yield "money.rewards: it is the whole pool since the start, so it can only grow"


def only_adds_rounds(before: Terms, after: Terms) -> bool:
    """Whether the terms differ in nothing but more rounds, and perhaps more rewards."""
    keys = {change.key for change in changed_keys(before, after)}
    return after.rounds > before.rounds and keys <= {"rounds", "money.rewards"}


def carried_over(state: Weights, before: Terms, after: Terms) -> Weights:
    """What a round under amended terms keeps of the last round's state: none of a method whose settings changed."""
    if before is after:
        return state
    old, new = _methods(before), _methods(after)
    changed = {name for name in old | new if old.get(name) != new.get(name)}
    return {key: array for key, array in state.items() if key.partition("|")[0] not in changed}


def _methods(terms: Terms) -> dict[str, Method | None]:
    """The methods that a config names, by the prefix of their state. A screen's default settings are left out."""
    aggregation = terms.aggregation
    screens = {method.use: method for method in aggregation.methods if method.settings}
    return {**screens, "rule": aggregation.rule, "optimizer": aggregation.optimizer}


def _keys(terms: Terms) -> Iterator[tuple[str, Any]]:
    """Each key with its value as JSON holds it, where a TOML date is text."""
    for name, value in terms.model_dump(mode="json").items():
        if isinstance(getattr(terms, name), BaseModel | dict):
            yield from ((f"{name}.{key}", item) for key, item in value.items())
        elif name == "sites":
            yield name, [site.name for site in terms.sites]
        else:
            yield name, value
