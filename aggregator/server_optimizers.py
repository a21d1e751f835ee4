"""Optimisers that smooth the aggregate before it moves the model.

They use only IEEE 754's basic operations, one value at a time, so every machine gets the same bits.
"""

import numpy as np
from pydantic import Field

from fedledger.config.methods import Section
from fedledger.kernels.aggregate import Aggregate
from fedledger.protocol.layout import Array, Weights


class ServerOptimizer(Section):
    def step(self, change: Array, state: Weights) -> Array:
        """`state` starts empty, and is changed in place."""
        raise NotImplementedError

    def apply(self, aggregate: Aggregate, state: Weights) -> Aggregate:
        """Returns the aggregate with its parameters replaced by the optimiser's step. Buffers stay as they are."""
        floats, size = aggregate.floats(), aggregate.layout.parameter_size
        floats[:size] = self.step(floats[:size], state)
        return Aggregate.nearest(aggregate.layout, floats)


class Momentum(ServerOptimizer):
    """FedAvgM: the aggregate, plus a share of the last step (Hsu 2019)."""

    momentum: float = Field(default=0.9, ge=0, lt=1, description="use a number from 0 to under 1")
    rate: float = Field(default=1.0, gt=0, le=1000, description="use a positive number, such as 1.0")

    def step(self, change: Array, state: Weights) -> Array:
        speed: Array = self.momentum * state.get("speed", np.zeros(1)) + change
        state["speed"] = speed
        return self.rate * speed


class Adam(ServerOptimizer):
    """FedAdam: a running mean of the aggregate, over its running size (Reddi 2021)."""

    rate: float = Field(default=0.01, gt=0, le=1000, description="use a positive number, such as 0.01")
    beta1: float = Field(default=0.9, ge=0, lt=1, description="use a number from 0 to under 1")
    beta2: float = Field(default=0.99, ge=0, lt=1, description="use a number from 0 to under 1")
    tau: float = Field(default=1e-3, ge=1e-12, le=1, description="use a small positive number, such as 0.001")

    def step(self, change: Array, state: Weights) -> Array:
        state["speed"] = self.beta1 * state.get("speed", np.zeros(1)) + (1 - self.beta1) * change
        power = state.get("power", np.array([self.tau * self.tau]))
        state["power"] = self.beta2 * power + (1 - self.beta2) * (change * change)
        step: Array = self.rate * state["speed"] / (np.sqrt(state["power"]) + self.tau)
        return step


OPTIMIZERS: dict[str, type[ServerOptimizer]] = {"momentum": Momentum, "adam": Adam}
