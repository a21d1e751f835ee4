"""The check on a round of secure aggregation that the replay of the aggregator's arithmetic leaves open."""

import numpy as np

from fedledger.auditor import decryptor
from fedledger.auditor.audit import Replay, Skipped, UnattributableFault
from fedledger.errors import BadInput, Malformed
from fedledger.protocol.round_record import Kernel
from fedledger.protocol.submission import hidden_updates
from fedledger.secure_aggregation.signed_sum import SignedSum


def hidden_sum(replay: Replay) -> None:
    """A skipped round's hidden sum was not opened, and a homomorphic sum is the one that its key gives."""
    verified_store = replay.audit.verified_store
    if not verified_store.capabilities.hides_updates:
        return
    if replay.outcome.kernel is Kernel.SKIPPED:
        _require_unopened(replay)
    # In protocol 1 the aggregate's own check opens the sum again.
    elif verified_store.capabilities.needs_decryptor and replay.context.agreement.protocol > 1:
        _require_true_sum(replay)


def _require_unopened(replay: Replay) -> None:
    """Lacking evidence is no fault: replies that the aggregator never got look like replies that it threw away."""
    round = replay.round
    if not replay.result.computation.scheme.stayed_closed(replay.context, replay.transcript):
        raise Skipped(
            f"cannot tell whether the aggregator saw the sum of round {round.number} before it skipped that round: "
            "too few parties signed that they did not help to open it"
        )


def _require_true_sum(replay: Replay) -> None:
    verified_store, folder = replay.audit.verified_store, replay.audit.target.holder_folder
    graph, size = replay.context.graph, verified_store.layout.size
    hidden, signed = hidden_updates(replay.submissions), SignedSum.within(replay.findings)
    holder = signed.check(graph, hidden, size)
    if folder is None or not decryptor.key_file(folder, signed.key_name).is_file():
        raise Skipped(f"needs the first auditor's sum keys; copy its folder {decryptor.KEYS_FOLDER}")
    try:
        own = decryptor.open_sum(folder, signed.key_name, holder, graph, hidden, size)
    except (Malformed, BadInput, OSError) as error:
        raise Skipped(f"cannot use the sum key of round {graph.round}: {error}") from None
    if own.nodes != signed.nodes or not np.array_equal(own.sums, signed.sums):
        raise UnattributableFault(
            f"auditor {holder} signed a sum that its key does not give, so the model is wrong from this round on; "
            "the aggregator is not at fault"
        )
