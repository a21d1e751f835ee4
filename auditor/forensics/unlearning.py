"""After the fact: a model without some nodes, or without a backdoor."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedledger.auditor.audit import Audit, Replay
from fedledger.auditor.forensics.tracing import clean_examples, with_updates
from fedledger.config.methods import Method
from fedledger.errors import BadInput
from fedledger.kernels.aggregate import combine
from fedledger.protocol.layout import Weights, apply_delta
from fedledger.protocol.model_file import encode_weights, model_hash
from fedledger.protocol.round_record import AggregationPlan, Kernel
from fedledger.reporting.progress import Progress
from fedledger.storage.atomic import write_durably

if TYPE_CHECKING:
    from fedledger.training.validation import Validation

_MOST_SITES = 50


def repair(audit: Audit, nodes: Collection[int], out: Path, progress: Progress) -> str:
    """Combines each round again without `nodes`, takes the differences off the model, and mends it. Gives its hash."""
    from fedledger.auditor.forensics.distillation import distil

    validation, verified_store, ledger = with_updates(audit), audit.verified_store, audit.ledger
    layout = verified_store.layout
    unknown = [node for node in nodes if not 0 <= node < len(ledger.nodes)]
    if unknown:
        raise BadInput(f"there is no node {unknown[0]}; give indices under {len(ledger.nodes)}")
    if any(audit.agreement_at(round.number).kernel in (Kernel.CUSTOM, Kernel.SMOOTHED) for round in ledger.line):
        raise BadInput("repair cannot combine rounds again under this rule or optimizer; it needs provable rounds")
    correction = np.zeros(layout.size)
    for done, round in enumerate(ledger.line, 1):
        assert round.outcome
        if any(entry.weight and entry.node in nodes for entry in round.entries):
            replay = Replay(audit, round, round.outcome)
            without = _without(replay.private_record.recipe, [node in nodes for node in replay.updates.nodes])
            correction += combine(replay.updates, without).floats() - replay.aggregate.floats()
        progress("Repairing", done, len(ledger.line))
    original = verified_store.model(ledger.tip)
    mended = distil(
        validation, apply_delta(layout, original, correction) | verified_store.frozen, original | verified_store.frozen
    )
    return _written(audit, mended, out)


def mend(audit: Audit, method: Method, out: Path) -> tuple[str, str]:
    """Removes a backdoor from the latest model. Returns the new model's hash, and what was done."""
    from fedledger.auditor.forensics.backdoor_removal import REMOVERS

    remover, validation, verified_store = method.build(REMOVERS, "METHOD"), clean_examples(audit), audit.verified_store
    with validation.threads(), validation.task.user_code(f"mending by {method.use}"):
        weights, description = remover.mend(
            validation,
            verified_store.layout,
            verified_store.model(audit.ledger.tip),
            _sites(audit, validation),
        )
    return _written(audit, weights, out), description


def _sites(audit: Audit, validation: "Validation") -> list[Any]:
    """The data of some nodes in good standing, where this machine ran them and owes them no privacy.

    Otherwise the validation set stands in.
    """
    from fedledger.training.trainer import Trainer

    agreement, data_of = audit.verified_store.agreement, audit.config.data_of
    if audit.target.url or agreement.terms.forbids_side_information:
        return [validation.dataset]
    trainer = Trainer(validation.task, agreement.layout, audit.verified_store.frozen)
    nodes = [node.index for node in audit.ledger.nodes if node.standing_turns and not node.penalties][:_MOST_SITES]
    return [trainer.dataset(node, data_of(node), audit.ledger.tip)[1] for node in nodes] or [validation.dataset]


def _written(audit: Audit, weights: Weights, out: Path) -> str:
    write_durably(out, encode_weights(weights | audit.verified_store.frozen))
    return model_hash(audit.verified_store.layout, weights)


def _without(recipe: AggregationPlan, dropped: list[bool]) -> AggregationPlan:
    weights = [0 if drop else weight for weight, drop in zip(recipe.weights, dropped, strict=True)]
    left = sum(map(bool, weights))
    trim = min(recipe.parameter, (left - 1) // 2) if recipe.kernel is Kernel.TRIMMED_SUM else recipe.parameter
    return AggregationPlan(
        kernel=recipe.kernel if left else Kernel.SKIPPED, weights=weights, clips=recipe.clips, parameter=trim
    )
