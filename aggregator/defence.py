"""The rule and the screens that a config names."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from fedledger.aggregator.optimizers import OPTIMIZERS, Optimizer
from fedledger.aggregator.rules import DEFAULT_RULE, RULES
from fedledger.aggregator.rules.custom import CustomRule
from fedledger.aggregator.rules.rule import Rule
from fedledger.aggregator.screens import DEFAULT_SCREENS, SCREENS, sparse_mask
from fedledger.aggregator.screens.custom import CustomScreen
from fedledger.aggregator.screens.screen import Screen
from fedledger.code import load_module
from fedledger.config import Kind, Method, Terms
from fedledger.errors import BadInput
from fedledger.record import Kernel


@dataclass(frozen=True)
class Defence:
    rule: Rule
    screens: dict[str, Screen]
    optimizer: Optimizer | None

    @classmethod
    def of(cls, terms: Terms, folder: Path | None) -> Self:
        """`folder` holds the caller's copy of the user's own methods. Without it they cannot be run."""
        named = terms.aggregation
        method = named.rule or Method(use=DEFAULT_RULE)
        if terms.central and named.rule and method.use != "mean":
            raise BadInput(
                f'aggregation.rule: central privacy is not proven for {method.use}; use "mean" or leave it out'
            )
        if named.hiding and (named.screens or (named.rule and method.use != "mean")):
            raise BadInput(
                "aggregation.hiding: screens and robust rules cannot see hidden updates; remove hiding, or leave out "
                "screens and rule"
            )
        rule = _build(method, "aggregation.rule", RULES, CustomRule, folder, arguments=2)
        if terms.round_size < rule.fewest_nodes():
            raise BadInput(
                f"aggregation.rule: {method.use} needs {rule.fewest_nodes()} nodes a round with these settings, and "
                f"there are {terms.round_size}; lower hostile, add nodes or choose another rule"
            )
        default = [] if named.rule or named.hiding else [Method(use=name) for name in DEFAULT_SCREENS]
        methods = default if named.screens is None else named.screens
        screens = {
            it.use: _build(it, "aggregation.screens", SCREENS, CustomScreen, folder, arguments=1) for it in methods
        }
        if len(screens) < len(methods):
            raise BadInput("aggregation.screens: a screen is named twice; name each one once")
        if terms.privacy and terms.privacy.kept_share < 1:
            screens[sparse_mask.NAME] = sparse_mask.SparseMask(kept_share=terms.privacy.kept_share)
        if named.examples_cap and method.use not in ("mean", "clipped-mean") and not method.file:
            raise BadInput(f'aggregation.examples_cap: {method.use} takes no weights; remove it, or use "clipped-mean"')
        return cls(
            rule, screens, named.optimizer.build(OPTIMIZERS, "aggregation.optimizer") if named.optimizer else None
        )

    def kernel(self, terms: Terms) -> Kernel:
        """What the chain is told of every round that is not skipped."""
        if terms.central or terms.aggregation.hiding:
            return Kernel.NOISY_SUM if terms.central else Kernel.HIDDEN_SUM
        return Kernel.SMOOTHED if self.optimizer else self.rule.kernel

    @property
    def runs_users_code(self) -> bool:
        return any(isinstance(method, CustomRule | CustomScreen) for method in (self.rule, *self.screens.values()))

    @property
    def uses_validation(self) -> bool:
        return self.runs_users_code or any(screen.needs_validation for screen in self.screens.values())


def _build(
    method: Method,
    key: str,
    built_in: Mapping[str, type[Kind]],
    custom: Callable[..., Kind],
    folder: Path | None,
    arguments: int,
) -> Kind:
    if method.file:
        function = _users_function(method, key, folder, arguments) if folder else _unavailable
        return custom(name=method.use, function=function)
    return method.build(built_in, key)


def _users_function(method: Method, key: str, folder: Path, arguments: int) -> Callable[..., Any]:
    path, name = folder / str(method.file), method.use.rpartition(":")[2]
    function = getattr(load_module(path, key), name, None)
    if not callable(function):
        raise BadInput(f"{key}: {path} has no function {name}; write it as file.py:function")
    try:
        inspect.signature(function).bind(*[None] * arguments, **method.settings)
    except TypeError as error:
        expected = ", ".join([*("view", "weights")[:arguments], *method.settings])
        raise BadInput(f"{key}: {method.use}: {error}; it must take ({expected})") from None
    return partial(function, **method.settings)


def _unavailable(*_: object) -> None:
    raise BadInput("this federation uses a method from a file; give your own copy of the config with --config")
