"""What a site learns from its own holdout: its gain from the federation, or the quality of a given model.

All of it is computed where the site's data is, and nothing is sent or stored.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_model
from torch import nn

from fedledger.config.schema import Config
from fedledger.contracts.site_history import SiteHistory
from fedledger.contracts.verified_store import VerifiedStore
from fedledger.errors import BadInput, Failure
from fedledger.protocol.layout import Weights
from fedledger.reporting.progress import Progress, silent
from fedledger.training import state_dict
from fedledger.training.alone import SoloTrainer, without_federation
from fedledger.training.carried_state import CarriedState
from fedledger.training.holdout import SiteHoldout
from fedledger.training.task import Task
from fedledger.training.trainer import Node

log = logging.getLogger(__name__)

Sites = Mapping[int, Path | None]
"""Each node's index, with the path of its data."""


@dataclass
class SiteResult:
    """Metrics on one site's holdout, by model. `problem` says why a model, or every model, is missing."""

    index: int
    name: str | None
    examples: int | None = None
    metrics: dict[str, dict[str, float | None]] = field(default_factory=dict)
    problem: str | None = None


def site_state(verified_store: VerifiedStore, home: Path, node: int, round: int) -> CarriedState:
    """Reads a site's state after a round. Raises `BadInput` if the terms give it a model of its own and it has none."""
    history = SiteHistory(home, verified_store)
    state = CarriedState.decode(history.read(node, history.last_stored(node, round)))
    if _is_personalised(verified_store, round) and not (state.local_layers or state.personal):
        raise BadInput(
            f"{home} holds no personal model of node {node} as of round {round}; a site has one after its first "
            "update, in the folder in which its node runs"
        )
    return state


def personal_model(verified_store: VerifiedStore, home: Path, node: int, round: int) -> Weights:
    """Returns a site's own whole model after a round: Ditto's, or the shared one with the site's local layers."""
    if not _is_personalised(verified_store, round):
        raise BadInput(
            "--personal: every site has the same model, since neither training.local_layers nor training.ditto is "
            "set; leave the option out"
        )
    shared = verified_store.model(round) | verified_store.frozen
    return site_state(verified_store, home, node, round).personal_model(shared)


def compare_with_alone(
    config: Config, verified_store: VerifiedStore, home: Path, sites: Sites, progress: Progress = silent
) -> list[SiteResult]:
    """Trains each site alone for as many turns as the federation gave it, and measures both models on its holdout.

    The models are called `alone` and `together`. Under Ditto there is `personal` too.
    """
    ledger, frozen = verified_store.ledger, verified_store.frozen
    if not ledger.trained_rounds:
        raise BadInput("the federation has not finished a round yet, so there is nothing to compare")
    verified_store.agreement_at(ledger.tip).require(config)
    task = Task(without_federation(config))
    task.require_holdout()
    solo = SoloTrainer(task, config.terms, verified_store.layout, verified_store.model(0), frozen)
    shared = verified_store.model(ledger.tip) | frozen
    trained = {round.number for round in ledger.line if round.trained}
    trained = {round for round in trained if not verified_store.agreement_at(round).terms.training.evaluate_only}

    def compare(holdout: SiteHoldout, result: SiteResult) -> None:
        state = site_state(verified_store, home, result.index, ledger.tip)
        result.metrics["together"] = holdout.metrics(shared | state.local_layers)
        if state.personal:
            result.metrics["personal"] = holdout.metrics(state.personal_model(shared))
        rounds = [round for round in ledger.nodes[result.index].selections if round in trained]
        if not rounds:
            raise BadInput("no round has had this site train yet")
        alone = solo.model(result.index, sites[result.index], rounds)
        result.metrics = {"alone": holdout.metrics(alone)} | result.metrics

    return _at_each_site(task, sites, ledger.tip, compare, partial(progress, "Training alone"))


def evaluate_at_sites(config: Config, model: Path, sites: Sites, progress: Progress = silent) -> list[SiteResult]:
    """Measures the model in a safetensors file on each site's holdout, and trains nothing. It is called `value`."""
    task = Task(without_federation(config))
    task.require_holdout()
    weights = state_dict.weights_of(_loaded(task, model))

    def measure(holdout: SiteHoldout, result: SiteResult) -> None:
        result.metrics["value"] = holdout.metrics(weights)

    return _at_each_site(task, sites, 1, measure, partial(progress, "Evaluating"))


def _loaded(task: Task, path: Path) -> nn.Module:
    model = task.model()
    try:
        load_model(model, path)
    except (OSError, SafetensorError, RuntimeError) as error:
        remedy = "name the weights of this task's model, as `fetch` or safetensors.torch.save_model writes them"
        raise BadInput(f"cannot load {path}: {' '.join(str(error).split())[:300]}; {remedy}") from None
    return model


def _at_each_site(
    task: Task,
    sites: Sites,
    round: int,
    measure: Callable[[SiteHoldout, SiteResult], None],
    progress: Callable[[int, int], None],
) -> list[SiteResult]:
    """One site's trouble costs the others nothing."""
    results: list[SiteResult] = []
    for index, data in sites.items():
        progress(len(results), len(sites))
        result = SiteResult(index, task.terms.site_name(index))
        results.append(result)
        try:
            holdout = SiteHoldout(task, Node(task, index, data, round))
            result.examples = holdout.examples
            measure(holdout, result)
        except Failure as failure:
            log.warning("%s: %s", result.name or f"node {index}", failure)
            result.problem = str(failure)
    progress(len(results), len(sites))
    return results


def _is_personalised(verified_store: VerifiedStore, round: int) -> bool:
    training = (verified_store.agreement_at(round) if round else verified_store.agreement).terms.training
    return training.has_personal_models
