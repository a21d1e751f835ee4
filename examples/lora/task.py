"""LoRA fine-tuning of a Hugging Face language model. The base model is frozen, so only the adapters travel."""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

DATA = Path(__file__).with_name("data")
BASE = DATA / "model" if (DATA / "model").is_dir() else "distilbert/distilgpt2"
LENGTH, TEST = 64, 16

logging.set_verbosity_error()
logging.disable_progress_bar()
text = "\n".join(path.read_text("utf-8-sig") for path in sorted(DATA.glob("*.txt")))
if not text:
    raise FileNotFoundError("put some text in data/, as .txt files")
tokens = torch.tensor(AutoTokenizer.from_pretrained(BASE)(text).input_ids)
passages = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
passages = passages[torch.randperm(len(passages))]


def model() -> nn.Module:
    """The frozen base model, with LoRA adapters of rank 8."""
    base = AutoModelForCausalLM.from_pretrained(BASE)
    return get_peft_model(base, LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM", fan_in_fan_out=True))


def dataset(node: Any) -> TensorDataset:
    """This node's passages."""
    return TensorDataset(passages[TEST + node.index :: node.count][: node.params["passages"]])


def forward(model: nn.Module, batch: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Scores each next token."""
    return model(input_ids=batch[0]).logits[:, :-1].flatten(0, 1), batch[0][:, 1:].flatten()


def optimizer(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    """AdamW on the adapters."""
    return torch.optim.AdamW(parameters, 2e-3)


def test_dataset() -> TensorDataset:
    """Passages that no node trains on."""
    return TensorDataset(passages[:TEST])
