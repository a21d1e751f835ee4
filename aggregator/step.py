"""One round's computation. The aggregator and the auditor call these same functions."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING

from fedledger.aggregator.defence import Defence
from fedledger.aggregator.rules.custom import CustomRule
from fedledger.aggregator.screens.screen import History, RoundView
from fedledger.agreement import Agreement
from fedledger.document import to_hex
from fedledger.exact.aggregate import Aggregate, combine, noisy_mean, private_clips
from fedledger.exact.threads import one_blas_thread
from fedledger.layout import Weights
from fedledger.record import ONE, Entry, Evidence, Kernel, Measurement, Offence, Part, Recipe
from fedledger.seeds import Secrets, derive
from fedledger.update import Updates

if TYPE_CHECKING:
    from fedledger.learning.validation import Validation


@dataclass(frozen=True)
class Judgement:
    """`findings` and `state` hold each screen's arrays under `screen|name`."""

    measurements: dict[str, Measurement]
    findings: Weights
    state: Weights


@dataclass(frozen=True)
class Attendance:
    """Every root that a node committed or signed, and the nodes whose answers came, abstentions too."""

    selected: int
    commitments: dict[int, bytes]
    answered: frozenset[int]


@dataclass(frozen=True)
class Step:
    agreement: Agreement
    defence: Defence

    def view(
        self, round: int, updates: Updates, history: History, validation: "Validation | None", secrets: Secrets | None
    ) -> RoundView:
        """Without `secrets` the view serves the built-in rules, and no screen."""
        seed, key = (secrets.seed("screens", round), secrets.sketch_key) if secrets else (b"", b"")
        return RoundView(round, updates, history, validation, self.agreement.policy, seed, key)

    def judge(self, view: RoundView, state: Weights, claimed: Judgement | None = None) -> Judgement:
        """Runs the screens. With `claimed`, they re-evaluate its findings and search for none."""
        measurements = {}
        findings: Weights = {}
        next_state: Weights = {}
        for name, screen in self.defence.screens.items():
            own = replace(
                view,
                seed=derive(view.seed, name),
                state=_part(state, name),
                findings=_part(claimed.findings, name) if claimed else {},
                claimed=claimed.measurements.get(name, Measurement()) if claimed else None,
            )
            if not len(view.updates):
                measurements[name] = Measurement(abstained="no updates")
            elif screen.needs_validation and view.validation is None:
                measurements[name] = Measurement(abstained="the task has no validation_dataset()")
            else:
                with one_blas_thread(), view.validation.threads() if view.validation else nullcontext():
                    measurements[name] = screen.measure(own)
            findings |= {f"{name}|{key}": array for key, array in own.findings.items()}
            next_state |= {f"{name}|{key}": array for key, array in own.state.items()}
        return Judgement(measurements, findings, next_state)

    def evidence(self, measurements: dict[str, Measurement]) -> list[Evidence]:
        policy, screens = self.agreement.policy, self.defence.screens
        return list(chain.from_iterable(screens[name].evidence(measurements[name], policy) for name in screens))

    def streak(
        self, node: int, offence: Offence, turns: list[int], evidence: Callable[[int], list[Evidence]]
    ) -> list[tuple[int, int]]:
        """Under privacy, evidence is opened only if it stands against a node in each of its last few `turns`.

        Gives the round and place of each piece, or nothing if there is no such streak.
        """
        needed, found = self.agreement.policy.strikes(offence), []
        for turn in reversed(turns[-needed:]):
            places = [i for i, it in enumerate(evidence(turn)) if it.test.offence is offence and node in it.accused]
            if not places:
                return []
            found.append((turn, places[0]))
        return found[::-1] if len(found) == needed else []

    def recipe(self, updates: Updates, attendance: Attendance, measurements: dict[str, Measurement]) -> Recipe:
        count = len(updates)
        skipped = Recipe(kernel=Kernel.SKIPPED, weights=[0] * count, clips=[0] * count)
        if len(attendance.answered) < self.agreement.terms.quorum_of(attendance.selected):
            return skipped
        if mechanism := self.agreement.mechanism:
            return Recipe(kernel=Kernel.NOISY_SUM, weights=[1] * count, clips=private_clips(updates, mechanism))
        weights = dict.fromkeys(updates.nodes, ONE)
        for name, screen in self.defence.screens.items():
            for node, weight in screen.weights(measurements[name], self.agreement.policy).items():
                weights[node] = min(weights[node], weight)
        rows = [row for row, node in enumerate(updates.nodes) if weights[node]]
        if not rows:
            return skipped
        recipe = self.defence.rule.recipe(updates.rows(rows), [weight for weight in weights.values() if weight])

        def spread(values: list[int]) -> list[int]:
            by_row = dict(zip(rows, values, strict=True))
            return [by_row.get(row, 0) for row in range(count)]

        return recipe.model_copy(update={"weights": spread(recipe.weights), "clips": spread(recipe.clips)})

    def aggregate(self, view: RoundView, attendance: Attendance, recipe: Recipe, noise_seed: bytes) -> Aggregate:
        updates, mechanism, rule = view.updates, self.agreement.mechanism, self.defence.rule
        if mechanism and recipe.kernel is Kernel.NOISY_SUM:
            # Bound to the inputs, so that not even a copy of the run, resumed twice, adds one noise to two sums.
            inputs = (f"{node}:{attendance.commitments[node].hex()}" for node in sorted(attendance.answered))
            return noisy_mean(updates, recipe.clips, mechanism, derive(noise_seed, *inputs))
        if isinstance(rule, CustomRule) and recipe.kernel is Kernel.CUSTOM:
            return combine(updates, recipe, rule.change(view, recipe.weights))
        return combine(updates, recipe)

    def entries(self, updates: Updates, attendance: Attendance, recipe: Recipe) -> list[Entry]:
        """What the chain learns about each commitment. Under privacy that is only whether its answer came."""
        parts = dict.fromkeys(attendance.commitments, (Part.MISSING, 0, 0))
        if self.agreement.mechanism:
            unused = recipe.kernel is Kernel.SKIPPED
            parts |= dict.fromkeys(attendance.answered, (Part.UNUSED, 0, 0) if unused else (Part.INCLUDED, 1, 0))
        else:
            parts |= dict.fromkeys(attendance.answered, (Part.ABSTAINED, 0, 0))
            parts |= zip(updates.nodes, zip(recipe.parts(), recipe.weights, recipe.clips, strict=True), strict=True)
        return [
            Entry(node=node, part=part, weight=weight, clip=clip, root=to_hex(attendance.commitments[node]))
            for node, (part, weight, clip) in sorted(parts.items())
        ]


def _part(arrays: Weights, screen: str) -> Weights:
    prefix = f"{screen}|"
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}
