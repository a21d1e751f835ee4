"""A fingerprint of a machine's arithmetic. Two processes with one fingerprint train to the same bits."""

import hashlib
import json
import os
import platform
import sys
from importlib import metadata
from pathlib import Path

import torch
from torch.nn import functional

from fedledger.protocol.document import sha256
from fedledger.site_audit.task_code import TaskCode
from fedledger.training.threads import one_thread

_ENVIRONMENT = ("ATEN_", "CUBLAS_", "DNNL_", "MKL_CBWR", "MKL_ENABLE", "NVIDIA_TF32", "ONEDNN_", "TORCH_ALLOW_TF32")
_CPU_FIELDS = ("model name", "cache size", "flags", "CPU part", "Features")


def arithmetic_fingerprint(device: torch.device, code: TaskCode) -> str:
    """Hashes all that decides rounding: the processor, the libraries and their switches, and a trial computation."""
    libraries = {"torch", "numpy", *code.imports}
    described = {
        "release": metadata.version("fedledger"),
        "python": sys.version_info[:2],
        "system": [sys.platform, platform.machine(), *platform.libc_ver()],
        "processor": _processor(),
        "accelerator": _accelerator(device),
        "libraries": {name: str(getattr(sys.modules.get(name), "__version__", "")) for name in libraries},
        "environment": {name: value for name, value in os.environ.items() if name.startswith(_ENVIRONMENT)},
        # The order of a set of strings differs between processes, and with it the order of a sum.
        "order of sets": hash("fedledger") if code.uses_sets else None,
        "trial": _trial(device),
    }
    return sha256(json.dumps(described, sort_keys=True).encode())


def _processor() -> list[str]:
    described = [platform.processor(), torch.backends.cpu.get_cpu_capability()]
    listing = Path("/proc/cpuinfo")
    if listing.is_file():
        first_core = listing.read_text("utf-8").partition("\n\n")[0]
        described += [line for line in first_core.splitlines() if line.startswith(_CPU_FIELDS)]
    return described


def _accelerator(device: torch.device) -> list[object]:
    if device.type != "cuda":
        return [device.type]
    card = torch.cuda.get_device_properties(device)
    return [card.name, card.multi_processor_count, torch.version.cuda, torch.backends.cudnn.version()]


@torch.no_grad()
def _trial(device: torch.device) -> str:
    """The hash of a convolution, a product and some functions, which shows switches such as TF32."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(8, 8, 16, 16, generator=generator, dtype=torch.float32, device="cpu").to(device)
    with one_thread():
        features = functional.conv2d(images, images[..., :3, :3]).flatten(1) / 8
        result = (features.tanh().T @ features).log_softmax(1).sum(0)
    return hashlib.sha256(result.float().cpu().numpy().tobytes()).hexdigest()
