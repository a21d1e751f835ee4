"""pfl's federated averaging, written as its tutorial is: one process, with torch's threads on every core."""

import time
from functools import cache

import torch
import workloads
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel

workload, new_model = workloads.asked()
model, ends = new_model(), []
model.loss = lambda images, labels: torch.nn.functional.cross_entropy(model.train()(images), labels)
# pfl evaluates each user in its first round. No other side does, so that is left empty.
model.metrics = lambda images, labels, **_: {"examples": Weighted(len(labels), 1)}


class Clock(TrainingProcessCallback):
    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        ends.append(time.time())
        return False, Metrics()


users = FederatedDataset(
    cache(lambda node: Dataset(workloads.share(workload, node), user_id=str(node))),
    get_user_sampler("minimize_reuse", list(range(workload.nodes))),
)
FederatedAveraging().run(
    NNAlgorithmParams(workload.compared_at, 10**6, workload.per_round, None),
    SimulatedBackend(users, users),
    PyTorchModel(model, torch.optim.SGD, torch.optim.SGD(model.parameters(), 1.0)),
    NNTrainHyperParams(
        local_num_epochs=1, local_learning_rate=workload.learning_rate, local_batch_size=workload.batch_size
    ),
    NNEvalHyperParams(local_batch_size=None),
    callbacks=[Clock()],
    send_metrics_to_platform=False,
)
workloads.report(workload, ends, model)
