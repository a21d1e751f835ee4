"""Why a node could not give an update.

An error's own message may quote the site's data, so it stays at the site. A `Cause` holds none of it.
"""

from enum import StrEnum

from fedledger.errors import BadInput, Failure, TaskFault
from fedledger.protocol.update import Diverged


class Cause(StrEnum):
    """A reason to abstain, with a fixed sentence and remedy."""

    UNREADABLE_DATA = "unreadable-data"
    NO_DATA = "no-data"
    NON_FINITE_DATA = "non-finite-data"
    NO_BATCH = "no-batch"
    NO_CHANGE = "no-change"
    ZERO_GRADIENT = "zero-gradient"
    DIVERGED = "diverged"
    OUT_OF_MEMORY = "out-of-memory"
    TASK_RAISED = "task-raised"
    TASK_UNSUITED = "task-unsuited"
    BUDGET_SPENT = "budget-spent"
    OTHER = "other"

    @property
    def sentence(self) -> str:
        """What happened, said of the node, with no capital and no full stop."""
        return _WORDS[self][0]

    @property
    def remedy(self) -> str:
        """What to do about it, in the same form."""
        return _WORDS[self][1]


_WORDS = {
    Cause.UNREADABLE_DATA: (
        "its data could not be read",
        "check the site's data path and files; the node's own log has the error",
    ),
    Cause.NO_DATA: ("it has no data", "check the site's data path, and that dataset() returns examples there"),
    Cause.NON_FINITE_DATA: (
        "its data holds a NaN or an infinity",
        "drop or fill in those values, in the site's files or in dataset()",
    ),
    Cause.NO_BATCH: (
        "its training loop ran no batch",
        "give the site more examples, or have train() use a smaller batch or drop_last=False",
    ),
    Cause.NO_CHANGE: (
        "train() changes no weight of the model that it is given",
        "train that model in place and step its optimiser, or load a copy's weights back with load_state_dict",
    ),
    Cause.ZERO_GRADIENT: (
        "its training steps were too small to change any weight",
        "do nothing if the model already fits the site's data; otherwise check the loss and the learning rate",
    ),
    Cause.DIVERGED: (
        "its training diverged, so the update is not finite or is too large to encode",
        "check the units and scale of the site's inputs and targets, or lower the learning rate",
    ),
    Cause.OUT_OF_MEMORY: ("it ran out of memory", "free memory at the site, or agree on a smaller batch"),
    Cause.TASK_RAISED: ("the task's code raised an exception", "see the traceback in the node's own log"),
    Cause.TASK_UNSUITED: (
        "the task cannot be trained as agreed",
        "the node's own log names the function or setting to change",
    ),
    Cause.BUDGET_SPENT: ("its privacy budget is spent", "further training needs a new federation with a new budget"),
    Cause.OTHER: ("it could not finish its turn", "see the node's own log"),
}


class Abstention(Failure):
    """A failure whose cause is known. `detail` is for the site alone."""

    def __init__(self, cause: Cause, detail: str = "") -> None:
        super().__init__(cause, detail)
        self.cause = cause
        self.detail = detail

    def __str__(self) -> str:
        detail = f" ({self.detail})" if self.detail else ""
        return f"{self.cause.sentence}{detail}; {self.cause.remedy}"


class UnreadableData(TaskFault):
    """The user's code raised while it built a node's data set, or read an example from it."""


def cause_of(error: Failure) -> Cause:
    """The cause of whatever a node's turn raised."""
    if isinstance(error, Abstention):
        return error.cause
    if isinstance(error, Diverged):
        return Cause.DIVERGED
    if isinstance(error, TaskFault) and error.__cause__ and out_of_memory(error.__cause__):
        return Cause.OUT_OF_MEMORY
    if isinstance(error, UnreadableData):
        return Cause.UNREADABLE_DATA
    if isinstance(error, TaskFault):
        return Cause.TASK_RAISED
    return Cause.TASK_UNSUITED if isinstance(error, BadInput) else Cause.OTHER


def out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. On the CPU and on MPS, torch says so only in a RuntimeError's text."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
