"""Chooses the round whose model is best on the validation set."""

from dataclasses import dataclass
from functools import cache

from fedledger.aggregator.stopping import validation_evaluator
from fedledger.algorithms.algorithm import ModelEvaluator
from fedledger.algorithms.factory import algorithm_for, load_project
from fedledger.config.stopping import Stopping
from fedledger.contracts.projects import HeldProjects
from fedledger.contracts.verified_store import VerifiedStore
from fedledger.errors import BadInput, Failure, TaskFault


@dataclass(frozen=True)
class BestModel:
    """The best round, and its figure on the validation set."""

    round: int
    metric: str
    value: float


def best_model(verified_store: VerifiedStore, projects: HeldProjects) -> BestModel:
    """The earliest standing round with the best `[stopping]` metric, or without that table the least validation loss.

    It takes the figures that the rounds record and the auditors replay. A round that has none, or that ran under other
    code or another validation set than the last one, is measured again with the caller's own copy of the project.
    """
    ledger = verified_store.ledger
    latest = verified_store.agreement_at(ledger.tip)
    stopping = latest.terms.stopping or Stopping()

    @cache
    def evaluator() -> ModelEvaluator:
        config = projects.for_agreement(latest)
        if config is None:
            raise BadInput(
                "not every round records a validation score, so give your own copy of the project with --config"
            )
        latest.require(config)
        project = load_project(config)
        try:
            own = validation_evaluator(project, verified_store.frozen)
            agreed = algorithm_for(latest.terms).holds_agreed_validation(project, latest)
        except TaskFault as error:
            raise BadInput(
                f"--best must measure some rounds on the validation set, which cannot be read here ({error}). A site's "
                "kit has none, so ask the owner or an auditor for the best round, and give it with --round"
            ) from None
        if not agreed:
            raise BadInput("validation_dataset() does not give the agreed validation set; restore its data")
        return own

    def metrics_of(round: int) -> dict[str, float | None]:
        agreement, recorded = verified_store.agreement_at(round), verified_store.record(round).validation_metrics
        measured_by = [(known.code, known.validation, known.terms.params) for known in (agreement, latest)]
        if stopping.metric in recorded and measured_by[0] == measured_by[1]:
            return recorded
        return evaluator().metrics(verified_store.model(round))

    best: tuple[float, BestModel] | None = None
    for number in (round.number for round in ledger.line if round.trained):
        metrics = metrics_of(number)
        score, value = stopping.score(metrics), metrics.get(stopping.metric)
        if score is not None and value is not None and (best is None or score > best[0]):
            best = score, BestModel(number, stopping.metric, value)
    if best is None:
        raise Failure(f"no round has trained a model with a finite validation {stopping.metric}")
    return best[1]
