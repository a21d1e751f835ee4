"""After the fact: a model without some nodes, or without a backdoor."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedledger.auditor.audit import Audit, Replay
from fedledger.auditor.tracing import clean_examples, with_updates
from fedledger.disk import write_durably
from fedledger.errors import BadInput
from fedledger.exact.aggregate import combine
from fedledger.layout import Weights, moved
from fedledger.methods import Method
from fedledger.model import encode_weights, model_hash
from fedledger.progress import Progress
from fedledger.record import Kernel, Recipe

if TYPE_CHECKING:
    from fedledger.learning.validation import Validation

_MOST_SITES = 50


def repair(audit: Audit, nodes: Collection[int], out: Path, progress: Progress) -> str:
    """Combines each round again without `nodes`, takes the differences off the model, and mends it. Gives its hash."""
    from fedledger.learning.mending.distilling import distil

    validation, archive, trail = with_updates(audit), audit.archive, audit.trail
    layout = archive.agreement.layout
    if unknown := [node for node in nodes if not 0 <= node < len(trail.nodes)]:
        raise BadInput(f"there is no node {unknown[0]}; give indices under {len(trail.nodes)}")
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
    mended = distil(validation, moved(layout, original, correction) | archive.frozen, original | archive.frozen)
    return _written(audit, mended, out)


def mend(audit: Audit, method: Method, out: Path) -> tuple[str, str]:
    """Gives the mended model's hash, and what was done."""
    from fedledger.learning.mending import MENDERS

    mender, validation, archive = method.build(MENDERS, "METHOD"), clean_examples(audit), audit.archive
    with validation.threads(), validation.task.blamed(f"mending by {method.use}"):
        weights, said = mender.mend(
            validation, archive.agreement.layout, archive.model(audit.trail.tip), _sites(audit, validation)
        )
    return _written(audit, weights, out), said


def _sites(audit: Audit, validation: "Validation") -> list[Any]:
    """The data of some nodes in good standing, where this machine ran them and owes them no privacy.

    Otherwise the validation set stands in.
    """
    from fedledger.learning.training import Trainer

    agreement, data_of = audit.archive.agreement, audit.config.data_of
    if audit.target.url or agreement.terms.guarded:
        return [validation.dataset]
    trainer = Trainer(validation.task, agreement.layout, audit.archive.frozen)
    nodes = [node.index for node in audit.trail.nodes if node.standing_turns and not node.penalties][:_MOST_SITES]
    return [trainer.dataset(it, data_of(it), audit.trail.tip)[1] for it in nodes] or [validation.dataset]


def _written(audit: Audit, weights: Weights, out: Path) -> str:
    write_durably(out, encode_weights(weights | audit.archive.frozen))
    return model_hash(audit.archive.agreement.layout, weights)


def _without(recipe: Recipe, dropped: list[bool]) -> Recipe:
    weights = [0 if drop else weight for weight, drop in zip(recipe.weights, dropped, strict=True)]
    left = sum(map(bool, weights))
    trim = min(recipe.parameter, (left - 1) // 2) if recipe.kernel is Kernel.TRIMMED_SUM else recipe.parameter
    return Recipe(kernel=recipe.kernel if left else Kernel.SKIPPED, weights=weights, clips=recipe.clips, parameter=trim)
