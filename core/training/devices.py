"""Where a process trains. Commands pass `--device` on through the environment, which workers inherit."""

import os

import torch

from fedledger.errors import BadInput


def chosen_device() -> torch.device:
    """The device that `--device` names, or the best one. Plain `cuda` deals the cards out among a run's workers."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    present = [kind for kind, count in counts.items() if count]
    name = os.environ.get("FEDLEDGER_DEVICE", "").strip().lower() or present[0]
    kind, _, index = name.partition(":")
    if kind not in present or (index and not (index.isdecimal() and int(index) < counts[kind])):
        cards = [f"cuda:{card}" for card in range(counts["cuda"])]
        raise BadInput(f"--device: this machine has no {name}; use one of: {', '.join([*present, *cards])}")
    if kind != "cuda":
        return torch.device(kind)
    card = int(index or os.environ.get("FEDLEDGER_WORKER", "0")) % counts["cuda"]
    torch.cuda.set_device(card)
    return torch.device("cuda", card)
