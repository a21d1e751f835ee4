"""After the fact: which nodes taught a model its wrong answers, and a model without them."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from eth_account.signers.local import LocalAccount

from fedledger.auditor import run_checks
from fedledger.auditor.audit import Audit, Replay, Skipped
from fedledger.contracts.federation import Reverted
from fedledger.contracts.trail import Trail
from fedledger.disk import write_durably
from fedledger.document import Document, Hash, from_hex, sha256
from fedledger.errors import BadInput
from fedledger.exact.aggregate import combine
from fedledger.layout import moved
from fedledger.model import encode_weights, model_hash
from fedledger.progress import Progress
from fedledger.record import Kernel, Recipe, fixed

if TYPE_CHECKING:
    from fedledger.learning.validation import Validation


class Trace(Document):
    """For each named node, its score in each round that counts against it. Its hash goes on chain with a charge."""

    examples_file: Hash
    examples: int
    round: int
    named: dict[int, dict[int, int]]


def trace(audit: Audit, examples: Path, progress: Progress) -> Trace:
    """Names a node for as many strikes as the backdoor screen needs, or for one round at three times the limit."""
    from fedledger.learning.blame import Blame

    validation, archive, line = _prepared(audit), audit.archive, audit.trail.line
    policy, strikes = archive.agreement.policy, dict[int, dict[int, int]]()
    with validation.threads():
        blame = Blame(validation, examples, archive.model(audit.trail.tip))
        for done, round in enumerate(line, 1):
            updates = archive.updates(archive.answers(round.number))
            view = audit.step.view(round.number, updates, archive, None, None)
            blame.start_from(view.model)
            for row, node in enumerate(updates.nodes):
                if (
                    score := fixed(blame.score(view.moved(updates[row].parameters(updates.layout))))
                ) >= policy.trigger_from:
                    strikes.setdefault(node, {})[round.number] = score
            progress("Tracing", done, len(line))
    named = {
        node: scores
        for node, scores in sorted(strikes.items())
        if len(scores) >= policy.backdoor_strikes or max(scores.values()) >= 3 * policy.trigger_from
    }
    return Trace(
        examples_file=sha256(examples.read_bytes()), examples=blame.examples, round=audit.trail.tip, named=named
    )


def charge(trail: Trail, key: LocalAccount, found: Trace) -> dict[int, str]:
    """Puts a trace to the contract. A majority of the auditors opens a case. Gives what became of each charge."""
    outcomes = {}
    for node in found.named:
        try:
            trail.federation.send(
                key, "charge", node, trail.nodes[node].standing_turns[-1], from_hex(sha256(found.encode()))
            )
            trail.refresh()
            outcomes[node] = f"charged, and {trail.nodes[node].status}"
        except Reverted as refusal:
            if refusal.error != "NoPenaltyFollows":
                raise
            outcomes[node] = "not charged: it has answered for those rounds already, or has no stake left"
    return outcomes


def repair(audit: Audit, nodes: Collection[int], out: Path, progress: Progress) -> str:
    """Combines each round again without `nodes`, takes the differences off the model, and mends it. Gives its hash."""
    from fedledger.learning.mending import mend

    validation, archive, trail = _prepared(audit), audit.archive, audit.trail
    layout = archive.agreement.layout
    if unknown := [node for node in nodes if not 0 <= node < len(trail.nodes)]:
        raise BadInput(f"there is no node {unknown[0]}; give indices under {len(trail.nodes)}")
    if out.exists():
        raise BadInput(f"{out} exists, and is never overwritten; name another file")
    if archive.agreement.kernel in (Kernel.CUSTOM, Kernel.SMOOTHED):
        raise BadInput("repair cannot combine rounds again under this rule or optimizer; it needs provable rounds")
    correction = np.zeros(layout.size)
    for done, round in enumerate(trail.line, 1):
        assert round.outcome
        if any(entry.weight and entry.node in nodes for entry in round.entries):
            replay = Replay(audit, round, round.outcome)
            without = _without(replay.workings.recipe, [node in nodes for node in replay.updates.nodes])
            correction += combine(replay.updates, without).floats() - replay.aggregate.floats()
        progress("Repairing", done, len(trail.line))
    original = archive.model(trail.tip)
    mended = mend(validation, moved(layout, original, correction) | archive.frozen, original | archive.frozen)
    write_durably(out, encode_weights(mended | archive.frozen))
    return model_hash(layout, mended)


def _prepared(audit: Audit) -> "Validation":
    try:
        if audit.inner_archive.agreement.mechanism:
            raise BadInput("this reads single updates, so its result would lie outside the run's epsilon")
        if audit.archive.agreement.terms.aggregation.hiding:
            raise BadInput("this reads single updates, and this federation hides them")
        if audit.pruned.through:
            raise BadInput(f"this reads every update, and those through round {audit.pruned.through} are pruned")
        run_checks.task(audit)
        if validation := audit.any_validation:
            return validation
    except Skipped as reason:
        raise BadInput(f"this {reason}") from None
    raise BadInput("this needs clean examples to compare with, and the task has no validation_dataset()")


def _without(recipe: Recipe, dropped: list[bool]) -> Recipe:
    weights = [0 if drop else weight for weight, drop in zip(recipe.weights, dropped, strict=True)]
    left = sum(map(bool, weights))
    trim = min(recipe.parameter, (left - 1) // 2) if recipe.kernel is Kernel.TRIMMED_SUM else recipe.parameter
    return Recipe(kernel=recipe.kernel if left else Kernel.SKIPPED, weights=weights, clips=recipe.clips, parameter=trim)
