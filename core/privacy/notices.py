"""What a user should hear before round 1 about a private federation that is allowed, but may disappoint."""

import math
from collections.abc import Iterator

from fedledger.config.schema import Terms
from fedledger.privacy.accounting import CentralDpMechanism, LocalDpBudget
from fedledger.privacy.dp_sgd_settings import clip_norm
from fedledger.training.task import Task

# On handwritten digits, small and large networks alike lost most of their accuracy under this ratio.
_LEAST_SIGNAL_TO_NOISE = 25
_SMALL_PRIVATE_STEP = 0.1


def privacy_notices(task: Task, budget: CentralDpMechanism | LocalDpBudget | None) -> Iterator[str]:
    """Yields warnings about the privacy settings. Each follows from the config and the task's code alone."""
    terms, training = task.terms, task.terms.training
    ratio = signal_to_noise(terms, budget) if isinstance(budget, CentralDpMechanism) else math.inf
    if ratio < _LEAST_SIGNAL_TO_NOISE:
        needed = math.ceil(terms.nodes * _LEAST_SIGNAL_TO_NOISE / ratio)
        yield (
            f"privacy.mode: the noise will drown what {terms.nodes} nodes can teach, so expect a poor model. Central "
            f"privacy hides a whole node, and at this epsilon needs at least {needed} nodes; for a few sites, use "
            'mode = "local", which hides each record'
        )
    rate_is_given = "learning_rate" in training.model_fields_set and not task.has("optimizer")
    if terms.capabilities.trains_privately and rate_is_given:
        step = training.learning_rate * clip_norm(task) / (1 - training.momentum)
        if step < _SMALL_PRIVATE_STEP:
            yield (
                f"training.learning_rate: local privacy clips gradients, so {training.learning_rate:g} may learn "
                "little; leave it out, and a rate is chosen to suit the noise"
            )
    if terms.forbids_side_information and task.has("holdout"):
        yield "task: holdout() is not called, since under privacy or hiding its figures would give a node's data away"


def signal_to_noise(terms: Terms, mechanism: CentralDpMechanism) -> float:
    """The furthest that a whole run's updates can move the model, over the deviation of its noise in that direction."""
    return terms.round_size * math.sqrt(terms.rounds) * mechanism.clip / mechanism.sigma
