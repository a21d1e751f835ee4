"""Trains the model from which `bagdasaryan-converged.toml` starts, on the pooled data of that grid's nodes."""

from pathlib import Path

import torch
from safetensors.torch import save_model
from torch.utils.data import ConcatDataset, DataLoader

from fedledger.config.schema import Config
from fedledger.lab.grid.plan import read_grid
from fedledger.lab.results import write_project
from fedledger.training.networks import descend
from fedledger.training.task import Task
from fedledger.training.trainer import Node

EPOCHS = 12

cell = read_grid(Path(__file__).resolve().with_name("bagdasaryan-converged.toml"))[0]
task = Task(Config.load(write_project(Path(__file__).parents[1] / "data" / "converged", cell.files)))
pooled = ConcatDataset([task.call("dataset", Node(task, node, None, 1)) for node in range(task.terms.nodes)])
model = task.model()
optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
for _ in range(EPOCHS):
    for batch in DataLoader(pooled, 32, shuffle=True):
        descend(optimizer, task.loss(*task.forward(model, batch)))
    schedule.step()
save_model(model, task.config.start_from)
