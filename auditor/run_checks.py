"""The checks on a run as a whole. Each function's name is the check's name."""

import re

from fedledger import store
from fedledger.accounting import MICRO
from fedledger.auditor.audit import Audit, Skipped, require
from fedledger.contracts.bytecode import require_genuine
from fedledger.contracts.selection import budget_is_spent
from fedledger.errors import Failure
from fedledger.model import decode_weights, same_bits
from fedledger.record import Part


class StrayFile(Failure):
    def __init__(self, name: str) -> None:
        super().__init__(f"the store holds {name!r}, which nothing on chain accounts for")
        match = re.match(r"rounds/([0-9]{5})/", name)
        self.round = int(match[1]) if match else 0


def contract(audit: Audit) -> None:
    """The contracts are fedledger's own, so their events mean what they say."""
    require_genuine(audit.trail)


def agreement(audit: Audit) -> None:
    """The agreement is the one on chain, and its noise keeps within the epsilon that it states."""
    agreed = audit.archive.agreement
    privacy, mechanism = agreed.terms.privacy, agreed.mechanism
    require(agreed.terms.central == (mechanism is not None), "the agreement's privacy has no mechanism to match")
    if privacy and mechanism:
        within = mechanism.spent(mechanism.turns) <= privacy.epsilon * MICRO + 1
        require(within and mechanism.delta == privacy.delta, "the agreed noise is too weak for the stated epsilon")


def first_model(audit: Audit) -> None:
    """The starting model and the frozen tensors are the agreed ones."""
    audit.archive.model_file(0)


def task(audit: Audit) -> None:
    """The auditor's own config, code and validation set are the agreed ones."""
    audit.archive.agreement.require(audit.config)
    _ = audit.validation


def pruning(audit: Audit) -> None:
    """Any pruning was signed by an aggregator, and reaches no round that can be challenged."""
    _ = audit.pruned


def inventory(audit: Audit) -> None:
    """The store holds nothing that the other checks did not read."""
    archive, trail = audit.inner_archive, audit.trail
    known = {store.AGREEMENT, store.PRUNED, store.round_file(0, store.MODEL)}
    known |= {store.FROZEN} if archive.agreement.frozen_file else set()
    for round in trail.line:
        findings = [store.FINDINGS] if audit.require_open(round.number).workings(round.number).findings_file else []
        known |= {
            store.round_file(round.number, name)
            for name in (store.MODEL, store.AGGREGATE, store.RECORD, store.WORKINGS, *findings)
        }
        known |= {
            store.update_file(round.number, entry.node) for entry in round.entries if entry.part is not Part.MISSING
        }
    rest = sorted((audit.names or set()) - known)
    unfinished = tuple(store.round_file(it.number, "") for it in trail.rounds[trail.tip :])
    if stray := [name for name in rest if not name.startswith(unfinished)]:
        raise StrayFile(stray[0])
    if rest:
        raise Skipped(f"the files of rounds after {trail.tip} are not checked, since those are open or overturned")


def completion(audit: Audit) -> None:
    """A finished run has trained its model, for the agreed rounds or until a privacy budget was spent."""
    trail = audit.trail
    if not trail.finished:
        return
    require(trail.trained_rounds, "the run has finished on its starting model, since every round was skipped")
    agreed = trail.extended_to or trail.federation.terms.rounds
    # Version 1 counted skipped rounds too.
    done = trail.trained_rounds if trail.federation.protocol > 1 else len(trail.line)
    if done < agreed:
        terms, next_round = audit.archive.agreement.terms, len(trail.rounds) + 1
        # The aggregator decided at some block after its last round, and nodes may have come or gone since.
        last = trail.line[-1].finalised_at
        blocks = {last} | {block for node in trail.nodes for block, _ in node.statuses if last < block < trail.finished}
        spent = any(budget_is_spent(trail, terms, next_round, block) for block in blocks)
        require(spent, f"the run was ended after {done} of the {agreed} agreed rounds")


def latest_model(audit: Audit) -> None:
    """The run's `model.safetensors` is its last round's. While it trains, the file may be a round behind."""
    archive, trail, last = audit.archive, audit.trail, audit.trail.tip
    if audit.latest_model is None:
        require(last == 0, f"{store.MODEL} is missing")
        return
    found = decode_weights(audit.latest_model)
    rounds = [last] if trail.finished else [*(round.number for round in reversed(trail.line)), 0]
    matches = any(same_bits(found, archive.model(round) | archive.frozen) for round in rounds)
    require(matches, f"{store.MODEL} is not the model of round {last}")


BEFORE_ROUNDS = (contract, agreement, first_model, task, pruning)
