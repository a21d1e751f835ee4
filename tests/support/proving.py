"""Rounds computed in Python, to be put before the referee."""

from dataclasses import dataclass, replace

from fedledger.auditor.fraud_proofs import aggregate_proof, step_proof
from fedledger.contracts.abi_types import Outcome, RoundData
from fedledger.kernels.aggregate import combine
from fedledger.kernels.model_step import next_model
from fedledger.protocol.document import NO_HASH, to_hex
from fedledger.protocol.model_file import model_hash
from fedledger.protocol.round_record import Entry, UpdateStatus
from fedledger.protocol.submission import Slot, Submission

from support.chain import AGGREGATOR, NODES


@dataclass(frozen=True)
class Computed:
    federation: object
    recipe: object
    submissions: list
    before: dict
    aggregate: object
    after: dict

    @classmethod
    def honestly(cls, federation, before, updates, recipe):
        submissions = [
            Submission.sign(updates.layout, Slot(federation.domain, 1, node), updates[node], NODES[node])
            for node in updates.nodes
        ]
        aggregate = combine(updates, recipe)
        return cls(federation, recipe, submissions, before, aggregate, next_model(before, aggregate))

    def off_by_one(self, coordinate):
        values = self.aggregate.values.copy()
        values[coordinate] += 1
        return replace(self, aggregate=replace(self.aggregate, values=values))

    @property
    def data(self):
        layout, recipe = self.aggregate.layout, self.recipe
        entries = [
            Entry(
                node=submission.slot.node,
                part=UpdateStatus.INCLUDED,
                weight=weight,
                clip=clip,
                root=to_hex(submission.root),
            )
            for submission, weight, clip in zip(self.submissions, recipe.weights, recipe.clips, strict=True)
        ]
        hashes = {"aggregate_root": self.aggregate.root, "model_hash": model_hash(layout, self.after)}
        outcome = Outcome(
            round=1,
            kernel=recipe.kernel,
            parameter=recipe.parameter,
            epsilon=0,
            record_hash=NO_HASH,
            evidence_root=NO_HASH,
            **hashes,
        )
        return RoundData(model_hash(layout, self.before), outcome, entries)

    def aggregate_proof(self, coordinate):
        counted = [
            submission for submission, weight in zip(self.submissions, self.recipe.weights, strict=True) if weight
        ]
        return aggregate_proof(self.before, self.aggregate, counted, coordinate)

    def step_proof(self, coordinate):
        return step_proof(self.before, self.aggregate, self.after, coordinate)

    def judge(self, proof, data=None):
        own = self.data
        record = self.federation.address, AGGREGATOR.address, own.digest
        return self.federation.judge(proof.function, record, (data or own).struct, *proof.arguments)
