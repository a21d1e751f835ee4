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
    """The agreed defence against Byzantine nodes: a rule, the screens in order, and any server optimiser."""

    rule: Rule
    screens: dict[str, Screen]
    optimizer: ServerOptimizer | None

    @classmethod
    def of(cls, terms: Terms, folder: Path | None) -> Self:
        """Builds the methods that the terms name, or raises `BadInput`.

        `folder` holds the caller's copy of the user's own methods. Without it they cannot be run.
        """
        named = terms.aggregation
        method = named.rule or Method(use=DEFAULT_RULE)
        if named.rule and method.use != "mean":
            require_compatible(terms, Feature.ROBUST_RULE, method.use)
        if named.screens:
            require_compatible(terms, Feature.SCREENS)
        rule = _build(method, "aggregation.rule", _RULES, CustomRule, folder, arguments=("view", "weights"))
        hidden = terms.capabilities.hides_updates
        default = (
            []
            if named.rule or hidden or terms.training.evaluate_only
            else [Method(use=name) for name in DEFAULT_SCREENS]
        )
        methods = default if named.screens is None else named.screens
        screens = {
            screen.use: _build(screen, "aggregation.screens", _SCREENS, CustomScreen, folder, arguments=("view",))
            for screen in methods
        }
        if len(screens) < len(methods):
            raise BadInput("aggregation.screens: a screen is named twice; name each one once")
        also_rules = [screen for screen in methods if screen.use in _BOTH]
        if isinstance(rule, Screen):
            screens[method.use] = rule
        elif not named.rule and also_rules:
            method, rule = also_rules[0], cast(Rule, screens[also_rules[0].use])
        for name, built in ({method.use: rule} | screens).items():
            _require_fit(terms, f"aggregation.{'rule' if built is rule else 'screens'}: {name}", built)
        if terms.kept_share < 1:
            screens[sparse_mask.NAME] = sparse_mask.SparseMask(kept_share=terms.kept_share)
        if named.examples_cap and not rule.takes_weights:
            raise BadInput(f'aggregation.examples_cap: {method.use} takes no weights; remove it, or use "clipped-mean"')
        review_of(terms)
        return cls(
            rule, screens, named.optimizer.build(OPTIMIZERS, "aggregation.optimizer") if named.optimizer else None
        )

    def require_suited(self, layout: Layout, validation: "Validation | None") -> None:
        """Raises `BadInput` if a screen needs something that the task has not."""
        for name, screen in self.screens.items():
            missing_requirement = screen.missing_requirement(layout, validation)
            if missing_requirement:
                raise BadInput(
                    f"aggregation: {name} needs {missing_requirement}; change the task, or choose another method"
                )

    @property
    def runs_users_code(self) -> bool:
        """Whether the rule or a screen comes from the user's own file."""
        return any(isinstance(method, CustomRule | CustomScreen) for method in (self.rule, *self.screens.values()))

    @property
    def uses_validation(self) -> bool:
        """Whether any method is given the validation set."""
        screens = self.screens.values()
        return self.runs_users_code or any(screen.needs_validation or screen.prefers_validation for screen in screens)


def _require_fit(terms: Terms, key: str, built: DefenceMethod) -> None:
    if terms.round_size < built.fewest_nodes():
        remedy = "add nodes or choose another method"
        if isinstance(built, ByzantineRobust):
            remedy = f"lower hostile, {remedy}"
        raise BadInput(
            f"{key} needs {built.fewest_nodes()} nodes a round with these settings, and there are "
            f"{terms.round_size}; {remedy}"
        )
    if terms.round_size > built.most_nodes:
        raise BadInput(f"{key} takes at most {built.most_nodes} nodes a round; lower nodes_per_round")
    if isinstance(built, ReweightingScreen) and not isinstance(built, CustomScreen):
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
