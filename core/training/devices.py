"""Where a process trains. Commands pass `--device` on through the environment, which workers inherit."""

import os

import torch

from fedledger.errors import BadInput


def chosen_device() -> torch.device:
    """Plain `cuda` deals the cards out among a run's workers."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    present = [kind for kind, count in counts.items() if count]
    kind, _, index = (name := os.environ.get("FEDLEDGER_DEVICE", "").strip().lower() or present[0]).partition(":")
    if kind not in present or (index and not (index.isdecimal() and int(index) < counts[kind])):
        cards = [f"cuda:{card}" for card in range(counts["cuda"])]
        raise BadInput(f"--device: this machine has no {name}; use one of: {', '.join([*present, *cards])}")
    if kind != "cuda":
        return torch.device(kind)
    torch.cuda.set_device(card := int(index or os.environ.get("FEDLEDGER_WORKER", "0")) % counts["cuda"])
    return torch.device("cuda", card)
