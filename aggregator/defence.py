"""The rule and the screens that a config names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from fedledger.aggregator.defence_method import ByzantineRobust, DefenceMethod
from fedledger.aggregator.rules import DEFAULT_RULE, RULES
from fedledger.aggregator.rules.custom import CustomRule
from fedledger.aggregator.rules.rule import Rule
from fedledger.aggregator.screens import DEFAULT_SCREENS, SCREENS, sparse_mask
from fedledger.aggregator.screens.custom import CustomScreen
from fedledger.aggregator.screens.reweighting import ReweightingScreen
from fedledger.aggregator.screens.screen import Screen
from fedledger.aggregator.server_optimizers import OPTIMIZERS, ServerOptimizer
from fedledger.config.compatibility import Feature, require_compatible
from fedledger.config.methods import Kind, Method
from fedledger.config.schema import Terms
from fedledger.errors import BadInput
from fedledger.protocol.baffle import review_of
from fedledger.protocol.layout import Layout

if TYPE_CHECKING:
    from fedledger.training.validation import Validation

# A method with both halves may be named as either.
_BOTH: dict[str, Any] = {
    name: kind for name, kind in (RULES | SCREENS).items() if issubclass(kind, Rule) and issubclass(kind, Screen)
}
_RULES: dict[str, type[Rule]] = RULES | _BOTH
_SCREENS: dict[str, type[Screen]] = SCREENS | _BOTH


@dataclass(frozen=True)
class Defence:
    rule: Rule
    screens: dict[str, Screen]
    optimizer: ServerOptimizer | None

    @classmethod
    def of(cls, terms: Terms, folder: Path | None) -> Self:
        """`folder` holds the caller's copy of the user's own methods. Without it they cannot be run."""
        named = terms.aggregation
        method = named.rule or Method(use=DEFAULT_RULE)
        if named.rule and method.use != "mean":
            require_compatible(terms, Feature.ROBUST_RULE, method.use)
        if named.screens:
            require_compatible(terms, Feature.SCREENS)
        rule = _build(method, "aggregation.rule", _RULES, CustomRule, folder, arguments=("view", "weights"))
        hidden = terms.capabilities.hides_updates
        default = [] if named.rule or hidden else [Method(use=name) for name in DEFAULT_SCREENS]
        methods = default if named.screens is None else named.screens
        screens = {
            it.use: _build(it, "aggregation.screens", _SCREENS, CustomScreen, folder, arguments=("view",))
            for it in methods
        }
        if len(screens) < len(methods):
            raise BadInput("aggregation.screens: a screen is named twice; name each one once")
        if isinstance(rule, Screen):
            screens[method.use] = rule
        elif not named.rule and (both := [it for it in methods if it.use in _BOTH]):
            method, rule = both[0], cast(Rule, screens[both[0].use])
        for name, defender in ({method.use: rule} | screens).items():
            _require_fit(terms, f"aggregation.{'rule' if defender is rule else 'screens'}: {name}", defender)
        if terms.kept_share < 1:
            screens[sparse_mask.NAME] = sparse_mask.SparseMask(kept_share=terms.kept_share)
        if named.examples_cap and not rule.takes_weights:
            raise BadInput(f'aggregation.examples_cap: {method.use} takes no weights; remove it, or use "clipped-mean"')
        review_of(terms)
        return cls(
            rule, screens, named.optimizer.build(OPTIMIZERS, "aggregation.optimizer") if named.optimizer else None
        )

    def require_suited(self, layout: Layout, validation: "Validation | None") -> None:
        for name, screen in self.screens.items():
            if missing_requirement := screen.missing_requirement(layout, validation):
                raise BadInput(
                    f"aggregation: {name} needs {missing_requirement}; change the task, or choose another method"
                )

    @property
    def runs_users_code(self) -> bool:
        return any(isinstance(method, CustomRule | CustomScreen) for method in (self.rule, *self.screens.values()))

    @property
    def uses_validation(self) -> bool:
        screens = self.screens.values()
        return self.runs_users_code or any(it.needs_validation or it.prefers_validation for it in screens)


def _require_fit(terms: Terms, key: str, defender: DefenceMethod) -> None:
    if terms.round_size < defender.fewest_nodes():
        remedy = "lower hostile, " * isinstance(defender, ByzantineRobust) + "add nodes or choose another method"
        raise BadInput(
            f"{key} needs {defender.fewest_nodes()} nodes a round with these settings, and there are "
            f"{terms.round_size}; {remedy}"
        )
    if terms.round_size > defender.most_nodes:
        raise BadInput(f"{key} takes at most {defender.most_nodes} nodes a round; lower nodes_per_round")
    if isinstance(defender, ReweightingScreen) and not isinstance(defender, CustomScreen):
        require_compatible(terms, Feature.REWEIGHTING_SCREEN, key)


def _build(
    method: Method,
    key: str,
    built_in: Mapping[str, type[Kind]],
    custom: Callable[..., Kind],
    folder: Path | None,
    arguments: tuple[str, ...],
) -> Kind:
    if method.file:
        function = method.function(folder, key, arguments) if folder else _unavailable
        return custom(name=method.use, function=function)
    return method.build(built_in, key)


def _unavailable(*_: object) -> None:
    raise BadInput("this federation uses a method from a file; give your own copy of the config with --config")
