"""Exact averaging of LoRA adapters, by freezing each one's random factor (FFA-LoRA, Sun 2024).

An adapter adds B @ A to a weight, and the mean of the sites' products is not the product of their means. With one A
for all sites it is: mean(B) @ A = mean(B @ A).
"""

from torch import nn

from fedledger.errors import BadInput

_KEY = "training.exact_lora"
# Each adapter's two factors, as peft, loralib and torchtune name them.
_PARTNERS = {"lora_a": "lora_b", "lora_embedding_a": "lora_embedding_b"}


def freeze_random_factors(model: nn.Module) -> None:
    """Freezes A in every adapter, or B where A starts at zero, as it does in an embedding's adapter."""
    parameters = {tuple(name.lower().split(".")): value for name, value in model.named_parameters()}
    if any("lora_magnitude_vector" in path or "magnitude" in path for path in parameters):
        raise BadInput(f"{_KEY}: DoRA normalises its weights, so they cannot be averaged exactly; turn DoRA off")
    adapters = 0
    for path, first in parameters.items():
        partner = tuple(_PARTNERS.get(part, part) for part in path)
        if partner == path or partner not in parameters:
            continue
        adapters += 1
        second = parameters[partner]
        if first.requires_grad and second.requires_grad:
            (first if first.any() else second).requires_grad_(False)
    if not adapters:
        raise BadInput(
            f"{_KEY}: the model has no parameters named lora_A and lora_B; name the factors so, or remove it"
        )
