"""Orders site audits from the contract, and posts their verdicts."""

from collections.abc import Iterable, Mapping

from eth_account.signers.local import LocalAccount

from fedledger.contracts.abi_types import Status, named, ordinal
from fedledger.contracts.audit_orders import AuditOrder, Ground, SiteReport
from fedledger.contracts.federation import Reverted
from fedledger.contracts.indexer import NodeState
from fedledger.contracts.ledger import Ledger
from fedledger.protocol.document import from_hex

# The nodes in one transaction, which keeps it well under the limit on gas.
_PAGE = 50


def audits_due(ledger: Ledger, nodes: Iterable[int]) -> dict[int, Ground]:
    """Returns those of these nodes for which an audit can be ordered now, each with its ground."""
    due: dict[int, Ground] = {}
    for page in _pages(nodes):
        grounds = [named(Ground, number) for number in ledger.federation.read("auditsDue", page)]
        due |= {node: ground for node, ground in zip(page, grounds, strict=True) if ground is not Ground.NONE}
    return due


def order_audits(ledger: Ledger, key: LocalAccount, nodes: Iterable[int]) -> list[int]:
    """Orders every audit that is due among these nodes, and returns the nodes for which one was."""
    due = list(audits_due(ledger, nodes))
    for page in _pages(due):
        # Anyone else may have ordered them meanwhile.
        ledger.attempt(key, "orderAudits", page, refusals=["NoAuditDue"])
    return due


def order_recent_audits(ledger: Ledger, key: LocalAccount) -> list[int]:
    """Orders what the last round may have made due: for its nodes and suspended ones or, at the end, for all."""
    if not ledger.line:
        return []
    recent = set(ledger.line[-1].selected)
    nodes = [
        node for node in ledger.nodes if ledger.finished or node.index in recent or node.status is Status.SUSPENDED
    ]
    return order_audits(ledger, key, [node.index for node in nodes])


def open_order(ledger: Ledger, node: NodeState) -> AuditOrder | None:
    """Returns a node's order, if it still takes verdicts."""
    undecided = node.audits and node.audits[-1].decision is None
    return node.audits[-1] if undecided and ledger.federation.read("auditIsOpen", node.index) else None


def report_audits(ledger: Ledger, key: LocalAccount, reports: Mapping[tuple[int, int], SiteReport]) -> None:
    """Posts an auditor's reports, each under its node and the number of its order. A late one is dropped."""
    structs = [
        (node, order, ordinal(report.verdict), from_hex(report.findings)) for (node, order), report in reports.items()
    ]
    for first in range(0, len(structs), _PAGE):
        page = structs[first : first + _PAGE]
        try:
            ledger.federation.send(key, "reportAudits", page)
        except Reverted as refusal:
            if refusal.error != "NoSuchOrder":
                raise
            # One order has lapsed or been decided meanwhile, which must not cost the others their verdicts.
            for struct in page:
                ledger.attempt(key, "reportAudits", [struct], refusals=["NoSuchOrder"])
    ledger.refresh()


def _pages(nodes: Iterable[int]) -> list[list[int]]:
    listed = list(nodes)
    return [listed[first : first + _PAGE] for first in range(0, len(listed), _PAGE)]
