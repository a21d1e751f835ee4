"""A participant's GAN, which draws the look of a class that only the victim holds."""

import torch
from pydantic import Field
from torch import Tensor, nn

from fedledger.errors import BadInput
from fedledger.kernels.model_step import next_model
from fedledger.lab.leakage.reconstruction import psnr
from fedledger.lab.leakage.simulator import VICTIM, Leak, LeakageSimulator, PrivacyAttack
from fedledger.training.randomness import seed_everything

_LATENT = 32
_BATCH = 32
# Without a pull towards its start, the generator drives every pixel to an extreme.
_PULL = 10


class ParticipantGan(PrivacyAttack):
    """Trains a generator against the global model, and teaches that model to reject its fakes (Hitaj 2017).

    The attacker has the second node's data, without the victim's commonest class. The victim's rarest class is taken
    from both, and labels the fakes.
    """

    steps: int = Field(default=20, ge=1, description="use the generator's steps in each round, such as 20")

    def run(self, simulator: LeakageSimulator) -> Leak:
        """Takes part in every round, and compares the generator's mean image with the class's."""
        (inputs, labels), (own_inputs, own_labels) = simulator.victim, simulator.examples(VICTIM + 1)
        counts = labels.bincount(minlength=simulator.logits(simulator.model(simulator.start), inputs[:1]).shape[1])
        spare, *_, wanted = counts.argsort(stable=True).tolist()
        kept = (own_labels != wanted) & (own_labels != spare)
        if not kept.any():
            raise BadInput("attacks: gan needs a third class at the second node, beside a wanted and a spare one")
        victims, known = simulator.protect((inputs[labels != spare], labels[labels != spare])), own_inputs[kept]
        seed_everything(simulator.random("generator").randint(2**31))
        generator = nn.Sequential(nn.Linear(_LATENT, 128), nn.ReLU(), nn.Linear(128, inputs[0].numel()))
        optimizer, weights = torch.optim.Adam(generator.parameters(), 0.002, (0.5, 0.999)), simulator.start
        # It starts from the mean of the attacker's own examples.
        centre = simulator.scaled(known).mean(0).logit(0.02)

        def draw(count: int) -> Tensor:
            shades: Tensor = (centre + generator(torch.randn(count, _LATENT)).view(count, *centre.shape)).sigmoid()
            return simulator.low + (simulator.high - simulator.low) * shades

        for round in range(1, simulator.task.terms.rounds + 1):
            model = simulator.model(weights)
            for _ in range(self.steps if round > 1 else 0):
                optimizer.zero_grad()
                fakes = draw(_BATCH)
                loss = nn.functional.cross_entropy(simulator.logits(model, fakes), torch.full((_BATCH,), wanted))
                loss += _PULL * (simulator.scaled(fakes) - centre.sigmoid()).square().mean()
                loss.backward(inputs=list(generator.parameters()))
                optimizer.step()
            fakes = draw(max(1, len(known) // 8)).detach()
            mixed = torch.cat([known, fakes]), torch.cat([own_labels[kept], torch.full((len(fakes),), spare)])
            datasets = victims, torch.utils.data.TensorDataset(*mixed)
            updates = {node: simulator.update(node, round, dataset, weights) for node, dataset in enumerate(datasets)}
            weights = next_model(weights, simulator.combined(updates, weights))
        true, found, guess = (
            simulator.scaled(images).mean(0) for images in (inputs[labels == wanted], draw(256).detach(), known)
        )
        figures = {
            "psnr": psnr((true - found).square().mean()),
            "guess_psnr": psnr((true - guess).square().mean()),
            "likeness": torch.cosine_similarity((true - guess).flatten(), (found - guess).flatten(), 0),
        }
        return Leak({name: float(value) for name, value in figures.items()}, (true[None].numpy(), found[None].numpy()))
