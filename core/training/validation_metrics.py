"""A model's metrics on the validation set, by which a run stops early and its best model is chosen."""

from fedledger.protocol.layout import Weights
from fedledger.training.batching import is_stream
from fedledger.training.evaluation import Evaluator
from fedledger.training.randomness import seed_everything, seed_for
from fedledger.training.task import Task


class ValidationEvaluator:
    """Measures models on `validation_dataset()`, from the same seed each time, so that an auditor can repeat it."""

    def __init__(self, task: Task, frozen: Weights) -> None:
        self._task = task
        self._frozen = frozen
        self._evaluator: Evaluator | None = None

    def metrics(self, weights: Weights) -> dict[str, float | None]:
        """Returns a model's metrics by name."""
        evaluator = self._evaluator
        if evaluator is None:
            dataset = self._task.shared_dataset("validation_dataset")
            evaluator = Evaluator(self._task, self._frozen, dataset)
            # A stream may be used up, so it is made again for each model.
            self._evaluator = None if is_stream(dataset) else evaluator
        seed_everything(seed_for(self._task.terms.seed, "validation metrics"))
        return evaluator.metrics(weights)
