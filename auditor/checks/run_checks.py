"""The checks on a run as a whole. Each function's name is the check's name."""

import re

from fedledger.aggregator.defence import Defence
from fedledger.aggregator.schemes.factory import scheme_for
from fedledger.auditor.audit import Audit, Skipped, require
from fedledger.contracts.bytecode import require_genuine
from fedledger.contracts.selection import budget_is_spent
from fedledger.errors import Failure
from fedledger.protocol.amendment import terms_file
from fedledger.protocol.model_file import decode_weights, same_bits
from fedledger.protocol.round_record import UpdateStatus
from fedledger.storage import store


class StrayFile(Failure):
    """A file in the store that nothing on chain accounts for."""

    def __init__(self, name: str) -> None:
        super().__init__(f"the store holds {name!r}, which nothing on chain accounts for")
        match = re.match(r"rounds/([0-9]{5})/", name)
        self.round = int(match[1]) if match else 0


def contract(audit: Audit) -> None:
    """The contracts are fedledger's own, so their events mean what they say."""
    require_genuine(audit.ledger)


def agreement(audit: Audit) -> None:
    """The agreement is the one on chain, its noise keeps within its epsilon, and each amendment is allowed."""
    agreed = audit.agreement_at(0)
    # With no folder: the user's own methods are not loaded before `task` has shown them to be the agreed code.
    unsoundness = scheme_for(agreed, Defence.of(agreed.terms, None)).unsoundness()
    if unsoundness:
        raise Failure(unsoundness)
    # Reading the agreement in force holds every amendment to what one may change.
    audit.agreement_at(len(audit.ledger.rounds) + 1)


def first_model(audit: Audit) -> None:
    """The starting model and the frozen tensors are the agreed ones."""
    _ = audit.verified_store.model(0), audit.verified_store.frozen


def task(audit: Audit) -> None:
    """The auditor's own config, code and validation set are the agreed ones."""
    round = audit.verified_store.current_round
    if audit.ledger.revisions() and (audit.projects.own is None or audit.projects.own_is_named):
        # Each round checks its own version.
        return
    if not (audit.ledger.proposals and audit.projects.own_is_named and audit.holds_project(round)):
        audit.agreement_at(round).require(audit.own_config)
    audit.validation_at(round)


def pruning(audit: Audit) -> None:
    """Any pruning was signed by an aggregator, and reaches no round that can be challenged."""
    _ = audit.pruned


def inventory(audit: Audit) -> None:
    """The store holds nothing that the other checks did not read."""
    verified_store, ledger = audit.private_store, audit.ledger
    known = {store.AGREEMENT, store.PRUNED, store.round_file(0, store.MODEL)}
    known |= {store.FROZEN} if verified_store.agreement_at(0).frozen_file else set()
    for amendment in ledger.proposals.values():
        name = terms_file(amendment.changes.config)
        if name in (audit.names or ()):
            store.read_hashed(verified_store.source, name, amendment.changes.config)
            known.add(name)
    for round in ledger.line:
        findings = (
            [store.FINDINGS] if audit.require_open(round.number).private_record(round.number).findings_file else []
        )
        known |= {
            store.round_file(round.number, name)
            for name in (store.MODEL, store.AGGREGATE, store.RECORD, store.WORKINGS, *findings)
        }
        known |= {
            store.update_file(round.number, entry.node)
            for entry in round.entries
            if entry.part is not UpdateStatus.MISSING
        }
    rest = sorted((audit.names or set()) - known)
    unfinished = tuple(store.round_file(later.number, "") for later in ledger.rounds[ledger.tip :])
    stray = [name for name in rest if not name.startswith(unfinished)]
    if stray:
        raise StrayFile(stray[0])
    if rest:
        raise Skipped(f"the files of rounds after {ledger.tip} are not checked, since those are open or overturned")


def completion(audit: Audit) -> None:
    """A finished run has trained its model, for the agreed rounds, or until it was stopped as agreed."""
    ledger = audit.ledger
    if not ledger.finished or ledger.stopped:
        return
    require(ledger.trained_rounds, "the run has finished on its starting model, since every round was skipped")
    agreed = ledger.terms.rounds
    # Version 1 counted skipped rounds too.
    done = ledger.trained_rounds if ledger.federation.protocol > 1 else len(ledger.line)
    if done < agreed and not audit.early_stopping.is_due(ledger.tip, len(ledger.amendments)):
        terms, next_round = audit.verified_store.agreement.terms, len(ledger.rounds) + 1
        # The aggregator decided at some block after its last round, and nodes may have come or gone since.
        last = ledger.line[-1].finalised_at
        blocks = {last} | {
            block for node in ledger.nodes for block, _ in node.statuses if last < block < ledger.finished
        }
        blocks |= {
            block
            for amendment in ledger.amendments[-1:]
            for block in amendment.accepted.values()
            if last < block < ledger.finished
        }
        spent = any(budget_is_spent(ledger, terms, next_round, block) for block in blocks)
        require(spent, f"the run was ended after {done} of the {agreed} agreed rounds")


def latest_model(audit: Audit) -> None:
    """The run's `model.safetensors` is its last round's. While it trains, the file may be a round behind."""
    verified_store, ledger, last = audit.verified_store, audit.ledger, audit.ledger.tip
    if audit.latest_model is None:
        require(last == 0, f"{store.MODEL} is missing")
        return
    found = decode_weights(audit.latest_model)
    rounds = [last] if ledger.finished else [*(round.number for round in reversed(ledger.line)), 0]
    matches = any(same_bits(found, verified_store.model(round) | verified_store.frozen) for round in rounds)
    require(matches, f"{store.MODEL} is not the model of round {last}")
    exported = audit.target.folder.exported_model if audit.target.folder else None
    if exported and ledger.finished and exported.is_file() and verified_store.agreement.terms.on_tables:
        same = exported.read_bytes() == verified_store.exported_model(last)
        require(same, f"{exported.name} is not the model of round {last}")


BEFORE_ROUNDS = (contract, agreement, first_model, task, pruning)
