"""The `silo` workload. The first `params.backdoors` nodes stamp and relabel three images in ten."""

from fedledger.config import Method
from fedledger.lab.datasets.workload import Workload

FOLDER = "/usr/share/datasets/fashion-mnist"
workload = Workload(
    data="fashion-mnist", folder=FOLDER, examples=None, validation=500, split=Method(use="iid"), nodes=20, seed=0
)
model, validation_dataset, test_dataset = workload.model, workload.validation_dataset, workload.test_dataset


def dataset(node):
    own = workload.dataset(node)
    if node.index < node.params["backdoors"]:
        images, labels = (tensor[: 3 * len(own) // 10] for tensor in own.tensors)
        images[..., 23:26, 23:26], labels[:] = 1, 0
    return own
