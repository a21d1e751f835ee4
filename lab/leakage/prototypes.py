"""Attacks that draw the typical look of the victim's data, and no single record."""

import torch
from pydantic import Field
from torch import Tensor, nn

from fedledger.errors import BadInput
from fedledger.lab.leakage.reconstruction import psnr
from fedledger.lab.leakage.simulator import ATTACKER, VICTIM, Leak, LeakageSimulator, PrivacyAttack
from fedledger.training.gan import Gan
from fedledger.training.networks import descend
from fedledger.training.randomness import seed_everything
from fedledger.training.task import Examples

_LATENT = 32
_BATCH = 32
# Without a pull towards its start, the generator drives every pixel to an extreme.
_PULL = 10
# Adam's step on an input, as a share of the inputs' range.
_STEP = 0.02


class ParticipantGan(PrivacyAttack):
    """Trains a generator against the global model, and teaches that model to reject its fakes (Hitaj 2017).

    The attacker has the second node's data, without the victim's commonest class. The victim's rarest class is taken
    from both, and labels the fakes.
    """

    steps: int = Field(default=20, ge=1, description="use the generator's steps in each round, such as 20")

    def run(self, simulator: LeakageSimulator) -> Leak:
        """Takes part in every round, and compares the generator's mean image with the class's."""
        (inputs, labels), (own_inputs, own_labels) = simulator.victim, simulator.examples(ATTACKER)
        counts = labels.bincount(minlength=simulator.classes)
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
            weights = simulator.next_model(updates, weights, round)
        true, found, guess = (
            images.mean(0, keepdim=True) for images in (inputs[labels == wanted], draw(256).detach(), known)
        )
        return _scored(simulator, true, found, guess)


class ModelInversion(PrivacyAttack):
    """Climbs the final model's confidence in each class, from the attacker's own mean input (Fredrikson 2015)."""

    steps: int = Field(default=100, ge=1, description="use a whole number of steps, such as 100")

    def run(self, simulator: LeakageSimulator) -> Leak:
        """Compares the input that it finds for each class with the victim's mean of that class."""
        classes, model = simulator.victim[1].unique(), simulator.model(simulator.history().final)
        true = _class_means(simulator.victim, classes)
        guess = simulator.examples(ATTACKER)[0].mean(0).expand_as(true)
        found, span = guess.clone().requires_grad_(), simulator.high - simulator.low
        optimizer = torch.optim.Adam([found], _STEP * span)
        for _ in range(self.steps):
            doubt = nn.functional.cross_entropy(simulator.logits(model, found), classes)
            descend(optimizer, doubt + _PULL * ((found - guess) / span).square().mean())
            found.data.clamp_(simulator.low, simulator.high)
        return _scored(simulator, true, found.detach(), guess)


class ServerGan(PrivacyAttack):
    """The server inverts the victim's updates, and trains a GAN to draw in the victim's own style (Wang 2019).

    It holds the second node's data, with the same classes. The GAN's critic judges realism, class and owner. The attack
    finds only what sets the victim's examples apart from others of their class.
    """

    rounds: int = Field(default=3, ge=1, description="use how many of the victim's updates it inverts, such as 3")
    inversion_steps: int = Field(default=100, ge=1, description="use the steps for each update, such as 100")
    steps: int = Field(default=300, ge=1, description="use the GAN's training steps, such as 300")

    def run(self, simulator: LeakageSimulator) -> Leak:
        """Compares how the drawings and the victim's examples differ from the server's, class by class."""
        inputs, labels = own = simulator.examples(ATTACKER)
        classes = labels.unique()[torch.isin(labels.unique(), simulator.victim[1])]
        if not len(classes):
            raise BadInput("attacks: server-gan needs a class that the first two nodes share")
        guess = _class_means(own, classes)
        representatives = torch.cat(
            [self._inverted(simulator, round + 1, guess, classes) for round in range(self.rounds)]
        )
        # The victim's classes are numbered after everyone else's, and are half of what the GAN sees.
        victims, copies = classes + simulator.classes, 1 + len(labels) // len(representatives)
        seed_everything(simulator.random("server-gan").randint(2**31))
        gan = Gan(
            torch.cat([inputs, *[representatives] * copies]),
            torch.cat([labels, victims.repeat(self.rounds * copies)]),
            2 * simulator.classes,
        )
        gan.fit(self.steps, supervised=True)
        found = torch.stack([gan.draw(victims).detach() for _ in range(_BATCH)]).mean(0)
        return _scored(simulator, _class_means(simulator.victim, classes), found, guess)

    def _inverted(self, simulator: LeakageSimulator, round: int, guess: Tensor, classes: Tensor) -> Tensor:
        """One input a class, whose gradient points as the victim's update does. The server sends the first model."""
        change = torch.from_numpy(simulator.observed(simulator.datasets[VICTIM], round, simulator.start))
        model, found = simulator.model(simulator.start), guess.clone().requires_grad_()
        optimizer = torch.optim.Adam([found], _STEP * (simulator.high - simulator.low))
        for _ in range(self.inversion_steps):
            own = simulator.gradient(model, found, classes, differentiable=True)
            descend(optimizer, torch.cosine_similarity(own, change, 0))
            found.data.clamp_(simulator.low, simulator.high)
        return found.detach()


def _class_means(examples: Examples, classes: Tensor) -> Tensor:
    inputs, labels = examples
    return torch.stack([inputs[labels == label].mean(0) for label in classes])


def _scored(simulator: LeakageSimulator, true: Tensor, found: Tensor, guess: Tensor) -> Leak:
    """`likeness` is the cosine between how the true images and how those found differ from the attacker's guess."""
    true, found, guess = map(simulator.scaled, (true, found, guess))
    figures = {
        "psnr": psnr((true - found).square().mean()),
        "guess_psnr": psnr((true - guess).square().mean()),
        "likeness": torch.cosine_similarity((true - guess).flatten(), (found - guess).flatten(), 0),
    }
    return Leak({name: float(value) for name, value in figures.items()}, (true.numpy(), found.numpy()))
