"""What the aggregator says in public when it gives up. An error's own text may hold a path, a key or data."""

from fedledger.contracts.federation import Reverted
from fedledger.errors import Failure, Malformed, TaskFault
from fedledger.protocol.abstention import out_of_memory
from fedledger.storage.store import NotStored


class AggregatorHalted(Failure):
    """A failure with a `public` reason, which may go on chain, and a detail that may not."""

    def __init__(self, public: str, detail: str = "") -> None:
        super().__init__(f"{public}; {detail}" if detail else public)
        self.public = public


def public_reason_for(error: Exception) -> str:
    """A sentence for the chain, which quotes nothing of the error's own text."""
    if isinstance(error, AggregatorHalted):
        return error.public
    if out_of_memory(error.__cause__ or error):
        cause = "it ran out of memory"
    elif isinstance(error, TaskFault):
        cause = "the task's code raised an exception"
    elif isinstance(error, OSError):
        cause = "its disk or operating system failed"
    elif isinstance(error, NotStored | Malformed):
        cause = "a file that it needs is missing or damaged"
    elif isinstance(error, Reverted):
        cause = f"the contract refused a call with {error.error}"
    else:
        cause = "it met an error"
    return f"{cause}; its operator has the details in its log, and starts it again to resume"
