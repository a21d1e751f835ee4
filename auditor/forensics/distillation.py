"""Restores the accuracy that a model loses when some updates are taken out of it."""

from itertools import chain, islice

from torch import Tensor, nn

from fedledger.protocol.layout import Weights
from fedledger.training import state_dict
from fedledger.training.local_loop import Sgd
from fedledger.training.model_cache import on_model
from fedledger.training.randomness import seed_everything
from fedledger.training.validation import Validation

_STEPS = 64
_BATCH = 32
_RATE = 0.01
_TEACHER_SHARE = 0.7


def distil(validation: Validation, reduced: Weights, original: Weights) -> Weights:
    """Tunes the reduced model by a short distillation from the original one, on the validation set.

    The other nodes' updates had adapted to the ones removed. A backdoor does not pass on, as no clean example holds its
    trigger.
    """
    task, (teacher, _) = validation.task, validation.models
    state_dict.load(teacher, original)

    def tune(model: nn.Module) -> Weights:
        seed_everything(0)
        optimizer = Sgd(list(model.eval().parameters()), _RATE, momentum=0.9)
        passes = (task.batches(validation.dataset, _BATCH, shuffle=True) for _ in range(_STEPS))
        for batch in islice(chain.from_iterable(passes), _STEPS):
            outputs, targets = task.forward(model, batch)
            loss = task.loss(outputs, targets)
            if isinstance(outputs, Tensor) and outputs.ndim == 2 and not targets.is_floating_point():
                taught = nn.functional.cross_entropy(outputs, task.forward(teacher, batch)[0].softmax(1))
                loss = (1 - _TEACHER_SHARE) * loss + _TEACHER_SHARE * taught
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 5.0)
            optimizer.step()
        return state_dict.weights_of(model)

    with task.user_code("tuning on validation_dataset()"), validation.threads():
        return on_model(task, reduced, tune)
