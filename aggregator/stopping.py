"""Early stopping, on the validation metrics in each round's record. The aggregator and the auditors share this."""

from typing import NamedTuple

from fedledger.algorithms.algorithm import ModelEvaluator, Project, StartingPoint
from fedledger.algorithms.factory import algorithm_for
from fedledger.config.loading import suggestion
from fedledger.contracts.indexer import RoundState
from fedledger.contracts.verified_store import VerifiedStore
from fedledger.errors import BadInput
from fedledger.protocol.layout import Weights


class _Streak(NamedTuple):
    """The best score so far, and the trained rounds since it."""

    best: float | None = None
    rounds_since: int = 0


class EarlyStopping:
    """Counts the trained rounds without a better validation score. Each amendment starts the count again."""

    def __init__(self, verified_store: VerifiedStore) -> None:
        self._verified_store = verified_store
        self._ledger = verified_store.ledger
        # By the hash of the round's opening, which a reorganisation changes.
        self._streaks: dict[str, _Streak] = {}

    def is_due(self, after: int, amendment: int) -> bool:
        """Whether the run must end after this round, as long as no more than so many amendments are adopted."""
        if not after or self._ledger.rounds[after - 1].amendment != amendment:
            return False
        stopping = self._verified_store.agreement_at(after).terms.stopping
        if stopping is None or stopping.patience is None:
            return False
        return self._streak(self._ledger.rounds[after - 1]).rounds_since >= stopping.patience

    def _streak(self, last: RoundState) -> _Streak:
        uncounted, streak = [], _Streak()
        round: RoundState | None = last
        while round and round.amendment == last.amendment:
            if round.opening_hash in self._streaks:
                streak = self._streaks[round.opening_hash]
                break
            uncounted.append(round)
            round = self._ledger.rounds[round.parent - 1] if round.parent else None
        for round in reversed(uncounted):
            streak = self._streaks[round.opening_hash] = self._after(streak, round)
        return streak

    def _after(self, streak: _Streak, round: RoundState) -> _Streak:
        stopping = self._verified_store.agreement_at(round.number).terms.stopping
        if stopping is None or not round.trained:
            return streak
        score = stopping.score(self._verified_store.record(round.number).validation_metrics)
        if score is not None and (streak.best is None or score > streak.best):
            return _Streak(score)
        return streak._replace(rounds_since=streak.rounds_since + 1)


def validation_evaluator(project: Project, frozen: Weights) -> ModelEvaluator:
    """What measures models on the project's validation set. Raises `BadInput` if it has none."""
    evaluator = algorithm_for(project.config.terms).validation_evaluator(project, frozen)
    if evaluator is None:
        raise BadInput(
            "stopping and choosing a model need a validation set, so that the test set stays unseen; add "
            "`def validation_dataset():` to the task"
        )
    return evaluator


def require_measurable(project: Project, start: StartingPoint) -> None:
    """Refuses a `[stopping]` table whose metric the project does not give."""
    stopping = project.config.terms.stopping
    if stopping:
        metrics = validation_evaluator(project, start.frozen).metrics(start.weights)
        if stopping.metric not in metrics:
            raise BadInput(
                f"stopping.metric: the task gives no {stopping.metric!r}; {suggestion(stopping.metric, metrics)}"
            )
