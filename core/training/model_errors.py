"""Tells a model that fails on some weights or inputs from a machine that fails.

The first is a fact about an update, which an auditor finds again. The second must never become a score.
"""

import logging
import re
from collections.abc import Callable
from typing import TypeVar

import torch

from fedledger.errors import Unreachable

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# What torch, or a model's own checks, raise on weights or inputs that the model was not made for.
_MODEL_ERRORS = (RuntimeError, ValueError, LookupError, AssertionError, ArithmeticError)
_MACHINE_ERRORS = (torch.OutOfMemoryError, torch.AcceleratorError, RecursionError, MemoryError, OSError)
# torch reports most troubles of memory, drivers and kernel libraries as a plain RuntimeError.
_MACHINE_WORDS = re.compile(
    r"memory|alloc|cuda (driver |runtime )?error|hip error|cudnn|cublas|cusolver|cufft|cusparse|nccl|miopen"
    r"|mps backend|metal|dnnl|mkl|primitive|resource|new thread|no space|open files",
    re.IGNORECASE,
)


def unless_model_fails(work: Callable[[], Result], control: Callable[[], object]) -> Result | None:
    """Returns the result of `work`, or None if the model itself fails in it. Raises on any trouble of the machine.

    An error is the model's only if it names no such trouble, if `control` (work that is known to be sound) then
    succeeds, and if `work` fails again after that.
    """
    try:
        return work()
    except _MODEL_ERRORS as error:
        _raise_if_machine(error)
    try:
        control()
    except _MODEL_ERRORS as error:
        raise _trouble(error) from error
    try:
        return work()
    except _MODEL_ERRORS as error:
        _raise_if_machine(error)
        log.debug("the model fails on these weights or inputs: %r", error)
    return None


def machine_trouble(error: BaseException) -> BaseException | None:
    """The error, or the cause that the task's code wrapped in it, if that names a trouble of the machine."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, _MACHINE_ERRORS) or _MACHINE_WORDS.search(str(cause)):
            return cause
        cause = cause.__cause__
    return None


def _raise_if_machine(error: BaseException) -> None:
    trouble = machine_trouble(error)
    if trouble:
        raise _trouble(trouble) from error


def _trouble(error: BaseException) -> Unreachable:
    return Unreachable(
        f"this machine could not run the model on the validation set ({type(error).__name__}: {error}); "
        "free some memory or choose another --device, then start again"
    )
