"""The default optimiser, beside torch's own."""

import pytest
import torch

from fedledger.training.local_loop import Sgd


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_sgd_gives_the_bits_of_torchs_own_class(momentum):
    start = torch.randn(50, generator=torch.Generator().manual_seed(0))
    ours, theirs = start.clone().requires_grad_(), start.clone().requires_grad_()
    for weight, optimizer in ((ours, Sgd([ours], 0.1, momentum)), (theirs, torch.optim.SGD([theirs], 0.1, momentum))):
        for _ in range(5):
            optimizer.zero_grad()
            weight.sin().sum().backward()
            optimizer.step()
    assert ours.equal(theirs)
