"""Short trainings of the task's own model, which show what some records would teach it."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from fedledger.auditor.site_audit.examples import LabelledExamples, Untestable
from fedledger.training import state_dict
from fedledger.training.randomness import seed_everything
from fedledger.training.task import Task

_STEPS = 300
_BATCH = 32
_RATE = 3e-3
# Weight decay makes the model learn what records share, where it would else memorise each of a few.
_DECAY = 0.01


class ProbeModel:
    """The task's starting model, after a few hundred steps of Adam on some examples.

    `emphasis` gives each example's chance of being drawn. Without it all are drawn alike.
    """

    def __init__(self, task: Task, examples: LabelledExamples, seed: int, emphasis: Tensor | None = None) -> None:
        self._task = task
        self._targets = examples.targets
        self._model = state_dict.starting_model(task).to(task.device)
        seed_everything(seed)
        chances = torch.ones(len(examples)) if emphasis is None else emphasis
        drawn = torch.multinomial(chances, _STEPS * _BATCH, replacement=True).split(_BATCH)
        with task.user_code("training on the records"):
            _train(task, self._model.train(), ((examples.inputs[rows], examples.targets[rows]) for rows in drawn))

    @torch.no_grad()
    def probabilities(self, inputs: Tensor) -> Tensor:
        """For each input, each class's probability. A single output is the logit of class 1."""
        outputs = []
        with self._task.user_code("running the model on the records"):
            for part in inputs.split(256):
                batch = self._task.to_device([part.clone(), self._targets[:1].repeat_interleave(len(part), 0)])
                scores = self._task.forward(self._model.eval(), batch)[0]
                if not isinstance(scores, Tensor) or scores.ndim > 2 or scores.shape[:1] != part.shape[:1]:
                    raise Untestable("the model's outputs are no class scores")
                outputs.append(scores.float().cpu().reshape(len(part), -1))
        scores = torch.cat(outputs).nan_to_num()
        if scores.shape[1] > 1:
            return scores.softmax(1)
        positive = scores if scores.min() >= 0 and scores.max() <= 1 else scores.sigmoid()
        return torch.cat([1 - positive, positive], 1)

    def classes(self, inputs: Tensor) -> Tensor:
        """Each input's likeliest class."""
        return self.probabilities(inputs).argmax(1)


def _train(task: Task, model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
    """By torch's own Adam step. Its optimiser class would spend seconds on importing the compiler."""
    trained: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
    averages, squares = ([torch.zeros_like(parameter) for parameter in trained] for _ in range(2))
    counts = [torch.tensor(0.0) for _ in trained]
    settings = {"beta1": 0.9, "beta2": 0.999, "lr": _RATE, "weight_decay": _DECAY, "eps": 1e-8}
    for batch in batches:
        loss = task.loss(*task.forward(model, task.to_device(list(batch))))
        gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
        dense = [gradient.to_dense().nan_to_num(0, 0, 0) for gradient in gradients]
        with torch.no_grad():
            adam(trained, dense, averages, squares, [], counts, amsgrad=False, maximize=False, **settings)  # type: ignore[arg-type]
