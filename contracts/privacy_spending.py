"""The privacy that a federation has spent, counted from the chain."""

from collections.abc import Collection

from fedledger.contracts.ledger import Ledger
from fedledger.protocol.agreement import Agreement


def epsilon_spent(ledger: Ledger, agreement: Agreement, round: int, included: Collection[int]) -> int:
    """Returns epsilon in millionths after a round that used the updates of `included`.

    Where nodes add their own noise, an upload that went unused has been seen too, so each selection counts. No node
    releases more updates than its budget has turns, however often it is selected.
    """
    budget = agreement.budget
    if budget is None:
        return 0
    if agreement.terms.capabilities.trains_privately:
        turns = ledger.most_selections(round)
    else:
        turns = ledger.most_turns(round, included)
    return budget.spent(min(turns, budget.turns))
