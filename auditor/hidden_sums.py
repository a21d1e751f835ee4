"""The check on a round of secure aggregation that the replay of the aggregator's arithmetic leaves open."""

import numpy as np

from fedledger.answer import hidden_updates
from fedledger.auditor import holding
from fedledger.auditor.audit import Blameless, Replay, Skipped
from fedledger.errors import BadInput, Malformed
from fedledger.hiding.aborts import Aborts
from fedledger.hiding.signed_sum import SignedSum
from fedledger.record import Kernel


def hidden_sum(replay: Replay) -> None:
    """A skipped round's hidden sum was not opened, and a homomorphic sum is the one that its key gives."""
    agreement = replay.audit.archive.agreement
    hiding = agreement.terms.aggregation.hiding
    if hiding and replay.outcome.kernel is Kernel.SKIPPED:
        _require_unopened(replay, hiding)
    # In protocol 1 the aggregate's own check opens the sum again.
    elif hiding == "homomorphic" and agreement.protocol > 1:
        _require_true_sum(replay)


def _require_unopened(replay: Replay, hiding: str) -> None:
    """Lacking evidence is no fault: replies that the aggregator never got look like replies that it threw away."""
    round = replay.round
    circle, aborts = replay.audit.archive.circle(round.number), Aborts.within(replay.findings)
    if hiding == "masking":
        unopened = aborts.rule_out_unmasking(circle)
    else:
        unopened = aborts.rule_out_decryption(circle, round.auditors[0])
    if not unopened:
        raise Skipped(
            f"cannot tell whether the aggregator saw the sum of round {round.number} before it skipped that round: "
            "too few parties signed that they did not help to open it"
        )


def _require_true_sum(replay: Replay) -> None:
    archive, folder = replay.audit.archive, replay.audit.target.holder_folder
    circle, size = archive.circle(replay.round.number), archive.agreement.layout.size
    hidden, signed = hidden_updates(replay.answers), SignedSum.within(replay.findings)
    holder = signed.check(circle, hidden, size)
    if folder is None or not holding.key_file(folder, signed.key_name).is_file():
        raise Skipped(f"needs the first auditor's sum keys; copy its folder {holding.KEYS_FOLDER}")
    try:
        own = holding.open_sum(folder, signed.key_name, holder, circle, hidden, size)
    except (Malformed, BadInput, OSError) as error:
        raise Skipped(f"cannot use the sum key of round {circle.round}: {error}") from None
    if own.nodes != signed.nodes or not np.array_equal(own.sums, signed.sums):
        raise Blameless(
            f"auditor {holder} signed a sum that its key does not give, so the model is wrong from this round on; "
            "the aggregator is not at fault"
        )
