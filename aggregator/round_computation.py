"""One round's computation. The aggregator and the auditor call these same functions."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TYPE_CHECKING

from fedledger.aggregator.defence import Defence
from fedledger.aggregator.round_metadata import reports, size_weight
from fedledger.aggregator.screens import sparse_mask
from fedledger.aggregator.view import History, RoundView, within
from fedledger.crypto.seeds import RoundSeeds, derive
from fedledger.kernels.aggregate import Aggregate, combine, noisy_mean, private_clips
from fedledger.kernels.threads import one_blas_thread
from fedledger.protocol.agreement import Agreement
from fedledger.protocol.document import from_hex, to_hex
from fedledger.protocol.layout import Array, Layout, Weights
from fedledger.protocol.node_metadata import NodeMetadata
from fedledger.protocol.round_record import (
    MAX_EVIDENCE,
    ONE,
    AggregationPlan,
    Entry,
    Evidence,
    Kernel,
    Offence,
    RoundMetadata,
    ScreenScores,
    UpdateStatus,
)
from fedledger.protocol.update import Update, Updates
from fedledger.secure_aggregation.fixed_point import OpenedSum

if TYPE_CHECKING:
    from fedledger.training.validation import Validation


@dataclass(frozen=True)
class ScreeningResult:
    """`findings` and `state` hold each screen's arrays under `screen|name`."""

    measurements: dict[str, ScreenScores]
    findings: Weights
    state: Weights


@dataclass(frozen=True)
class RoundSubmissions:
    """Every root that a node committed or signed, and the nodes whose answers came, abstentions too.

    Under hiding, `hidden_senders` holds the nodes that sent a hidden update.
    `total` is their sum, if it could be opened.
    """

    selected: int
    commitments: dict[int, bytes]
    answered: frozenset[int]
    hidden_senders: frozenset[int] = frozenset()
    total: OpenedSum | None = None
    notes: dict[int, NodeMetadata] = field(default_factory=dict)


@dataclass(frozen=True)
class RoundComputation:
    agreement: Agreement
    defence: Defence

    def view(
        self, round: int, updates: Updates, history: History, validation: "Validation | None", seeds: RoundSeeds | None
    ) -> RoundView:
        """Without `seeds` the view serves the built-in rules, and no screen."""
        seed, key = (from_hex(seeds.screens), from_hex(seeds.sketch)) if seeds else (b"", b"")
        return RoundView(round, updates, history, validation, self.agreement.policy, seed, key)

    def judge(self, view: RoundView, state: Weights, claimed: ScreeningResult | None = None) -> ScreeningResult:
        """Runs the screens. With `claimed`, they re-evaluate its findings and search for none."""
        measurements = {}
        findings: Weights = {}
        next_state: Weights = {}
        already_excluded = set[int]()
        for name, screen in self.defence.screens.items():
            own = replace(
                view,
                seed=derive(view.seed, name),
                state=within(state, f"{name}|"),
                findings=within(claimed.findings, f"{name}|") if claimed else {},
                claimed=claimed.measurements.get(name, ScreenScores()) if claimed else None,
                already_excluded=frozenset(already_excluded),
            )
            if screen.needs_updates and not len(view.updates):
                measurements[name] = ScreenScores(abstained="no updates")
            elif screen.needs_validation and view.validation is None:
                measurements[name] = ScreenScores(abstained="the task has no validation_dataset()")
            else:
                with one_blas_thread(), view.validation.threads() if view.validation else nullcontext():
                    measurements[name] = screen.measure(own)
            already_excluded |= {node for node, it in screen.weights(measurements[name], view.policy).items() if not it}
            findings |= {f"{name}|{key}": array for key, array in own.findings.items()}
            next_state |= {f"{name}|{key}": array for key, array in own.state.items()}
        return ScreeningResult(measurements, findings, next_state)

    def mask(self, layout: Layout, findings: Weights) -> Array | None:
        """The aggregator writes the findings, so a mask among them counts only if the agreement asks for one."""
        return sparse_mask.kept(layout, findings) if sparse_mask.NAME in self.defence.screens else None

    def masked(self, view: RoundView, findings: Weights) -> RoundView:
        """The view that is combined: under Fed-SMP, with the updates cut to the round's mask."""
        return replace(view, updates=view.updates.within(self.mask(view.updates.layout, findings)), findings=findings)

    def evidence(self, measurements: dict[str, ScreenScores]) -> list[Evidence]:
        """What the contract is told. The limits are calibrated on plain updates, so where honest nodes add noise,
        only what no noise could explain counts."""
        policy, screens = self.agreement.policy, self.defence.screens
        found = chain.from_iterable(screens[name].evidence(measurements[name], policy) for name in screens)
        counted = [it for it in found if it.certain or not self.agreement.terms.updates_are_perturbed]
        return counted if self.agreement.mechanism else counted[:MAX_EVIDENCE]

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

    def recipe(
        self, updates: Updates, round_submissions: RoundSubmissions, measurements: dict[str, ScreenScores]
    ) -> AggregationPlan:
        count = len(updates)
        skipped = AggregationPlan(kernel=Kernel.SKIPPED, weights=[0] * count, clips=[0] * count)
        if len(round_submissions.answered) < self.agreement.terms.quorum_of(round_submissions.selected):
            return skipped
        if self.agreement.terms.aggregation.hiding:
            return (
                AggregationPlan(kernel=Kernel.HIDDEN_SUM, weights=[], clips=[]) if round_submissions.total else skipped
            )
        if mechanism := self.agreement.mechanism:
            return AggregationPlan(
                kernel=Kernel.NOISY_SUM, weights=[1] * count, clips=private_clips(updates, mechanism)
            )
        weights = dict.fromkeys(updates.nodes, ONE)
        for name, screen in self.defence.screens.items():
            for node, weight in screen.weights(measurements[name], self.agreement.policy).items():
                weights[node] = min(weights[node], weight)
        terms = self.agreement.terms
        weights = {
            node: -(-it * size_weight(terms, round_submissions.notes.get(node)) // ONE) for node, it in weights.items()
        }
        if not any(weights.values()):
            return skipped
        rule = self.defence.rule
        measured = next((measurements[name] for name, it in self.defence.screens.items() if id(it) == id(rule)), None)
        return rule.plan(updates, list(weights.values()), measured)

    def aggregate(
        self, view: RoundView, round_submissions: RoundSubmissions, recipe: AggregationPlan, noise_seed: bytes
    ) -> Aggregate:
        updates, mechanism, rule = view.updates, self.agreement.mechanism, self.defence.rule
        if mechanism and recipe.kernel is Kernel.NOISY_SUM:
            # Bound to the inputs, so that not even a copy of the run, resumed twice, adds one noise to two sums.
            inputs = (
                f"{node}:{round_submissions.commitments[node].hex()}" for node in sorted(round_submissions.answered)
            )
            mask = self.mask(updates.layout, view.findings)
            return noisy_mean(updates, recipe.clips, mechanism, derive(noise_seed, *inputs), mask)
        if round_submissions.total and recipe.kernel is Kernel.HIDDEN_SUM:
            return round_submissions.total.mean
        if recipe.kernel is Kernel.CUSTOM:
            return combine(updates, recipe, Update.of_parameters(updates.layout, rule.change(view, recipe)))
        return combine(updates, recipe)

    def kernel(self, recipe: AggregationPlan) -> Kernel:
        """What the chain is told."""
        return Kernel.SKIPPED if recipe.kernel is Kernel.SKIPPED else self.agreement.kernel

    def combined(
        self,
        view: RoundView,
        round_submissions: RoundSubmissions,
        recipe: AggregationPlan,
        noise_seed: bytes,
        state: Weights,
    ) -> tuple[Aggregate, Weights]:
        """The aggregate after any server optimiser; and the rule's and that optimiser's part of the next state."""
        own = {name: within(state, f"{name}|") for name in ("rule", "optimizer")}
        aggregate = self.aggregate(replace(view, state=own["rule"]), round_submissions, recipe, noise_seed)
        if self.defence.optimizer and recipe.kernel is not Kernel.SKIPPED:
            aggregate = self.defence.optimizer.smooth(aggregate, own["optimizer"])
        return aggregate, {f"{name}|{key}": array for name in own for key, array in own[name].items()}

    def reports(self, round_submissions: RoundSubmissions, entries: list[Entry]) -> RoundMetadata:
        counted = [entry.node for entry in entries if entry.part is UpdateStatus.INCLUDED]
        return reports(self.agreement, round_submissions.notes, counted, round_submissions.selected)

    def entries(self, updates: Updates, round_submissions: RoundSubmissions, recipe: AggregationPlan) -> list[Entry]:
        """What the chain learns about each commitment. Under privacy that is only whether its answer came."""
        parts = dict.fromkeys(round_submissions.commitments, (UpdateStatus.MISSING, 0, 0))
        if self.agreement.mechanism:
            unused = recipe.kernel is Kernel.SKIPPED
            parts |= dict.fromkeys(
                round_submissions.answered, (UpdateStatus.UNUSED, 0, 0) if unused else (UpdateStatus.INCLUDED, 1, 0)
            )
        else:
            parts |= dict.fromkeys(round_submissions.answered, (UpdateStatus.ABSTAINED, 0, 0))
            parts |= zip(updates.nodes, zip(recipe.parts(), recipe.weights, recipe.clips, strict=True), strict=True)
            parts |= dict.fromkeys(round_submissions.hidden_senders, (UpdateStatus.UNUSED, 0, 0))
            if round_submissions.total and recipe.kernel is Kernel.HIDDEN_SUM:
                parts |= dict.fromkeys(round_submissions.total.nodes, (UpdateStatus.INCLUDED, 1, 0))
        return [
            Entry(node=node, part=part, weight=weight, clip=clip, root=to_hex(round_submissions.commitments[node]))
            for node, (part, weight, clip) in sorted(parts.items())
        ]


def restored(history: History, round: int, reports: RoundMetadata) -> Weights | None:
    """The model before the one that the nodes have voted out, if they have."""
    parent = history.parent(round)
    return history.model(history.parent(parent)) if reports.restores(parent) else None
