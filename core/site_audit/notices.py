"""What the owner and a site should hear, before round 1, about a task that site audits cannot serve in full."""

from collections.abc import Iterator

from fedledger.site_audit.task_code import TaskCode
from fedledger.training.task import Task


def site_audit_notices(task: Task) -> Iterator[str]:
    """Yields what the task's code alone shows."""
    if not task.terms.audits_sites:
        return
    writes = TaskCode(task.config.task).writes
    if writes:
        yield (
            f"site audits will not replay this task by themselves: its training calls {writes}(), so a replay might "
            "overwrite a site's files. Keep state in node.state, or set site_audits.enabled = false"
        )
