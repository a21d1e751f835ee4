"""Once a site audit has found a backdoor's authors, `run` writes a model without them beside the last one."""

import logging

from eth_account.signers.local import LocalAccount

from fedledger.auditor.audit import Audit
from fedledger.auditor.locator import FederationLocator
from fedledger.auditor.penalty_explanation import is_penalised
from fedledger.config.schema import Config
from fedledger.contracts.audit_orders import SiteVerdict
from fedledger.contracts.ledger import Ledger
from fedledger.errors import BadInput, TaskFault
from fedledger.protocol.document import from_hex
from fedledger.protocol.round_record import UpdateStatus
from fedledger.reporting.progress import silent
from fedledger.storage.run_directory import RunDirectory

log = logging.getLogger(__name__)

REPAIRED_MODEL = "repaired.safetensors"


def offer_repair(ledger: Ledger, folder: RunDirectory, config: Config, auditor: LocalAccount) -> None:
    """Repairs the last model if a site with a confirmed mark has shaped it, and records that on chain."""
    from fedledger.auditor.forensics.unlearning import repair

    marked = {
        node.index
        for node in ledger.nodes
        if is_penalised(node) and any(order.decision is SiteVerdict.MARKED for order in node.audits)
    }
    if not marked:
        return
    authors = sorted(marked & {node for round in ledger.line for node in round.nodes(UpdateStatus.INCLUDED)})
    out = folder.path / REPAIRED_MODEL
    recorded = any((earlier.round, earlier.without) == (ledger.tip, authors) for earlier in ledger.repairs.values())
    if not authors or (recorded and out.is_file()):
        return
    try:
        model = repair(Audit(FederationLocator.named(folder.path), ledger, config), authors, out, silent)
    except (BadInput, TaskFault) as trouble:
        log.warning("no repaired model was written: %s", trouble)
        return
    if model not in ledger.repairs:
        ledger.federation.send(auditor, "recordRepair", from_hex(model), ledger.tip, authors)
        ledger.refresh()
