"""The store, read through the chain: every file is checked against the hash or commitment that binds it."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property, lru_cache

from fedledger import store
from fedledger.answer import Answer, Slot
from fedledger.contracts.trail import Trail
from fedledger.document import from_hex
from fedledger.errors import Corrupted, Malformed
from fedledger.exact.aggregate import Aggregate
from fedledger.hiding.circle import Circle
from fedledger.hiding.grid import Grid
from fedledger.layout import Weights
from fedledger.model import decode_weights, encode_weights, model_hash
from fedledger.notes import Moments
from fedledger.record import Part, RoundRecord, Test, Workings
from fedledger.store import NotStored, Source, read_hashed, round_file, update_file
from fedledger.update import Update, Updates, fits_memory


class Archive:
    def __init__(self, trail: Trail, source: Source) -> None:
        self.trail = trail
        self.source = source
        self.agreement = trail.agreement(source)
        # Screens look a few rounds back, but very large models are read again.
        self._checked_model = lru_cache(maxsize=6 if fits_memory(self.agreement.layout, 4) else 2)(self._model)

    @cached_property
    def frozen(self) -> Weights:
        expected = self.agreement.frozen_file
        return decode_weights(read_hashed(self.source, store.FROZEN, expected)) if expected else {}

    def model(self, round: int) -> Weights:
        """The weights that change, after a round. Round 0 is the starting model."""
        return self._checked_model(round, self.trail.model_hash(round))

    def parent(self, round: int) -> int:
        return self.trail.rounds[round - 1].parent

    def aggregate(self, round: int) -> Aggregate:
        """The aggregator's own, right or wrong."""
        name, outcome = round_file(round, store.AGGREGATE), self.trail.rounds[round - 1].outcome
        data = read_hashed(self.source, name, self.record(round).aggregate_file)
        aggregate = Aggregate.decode(self.agreement.layout, data)
        if not outcome or aggregate.root != outcome.aggregate_root:
            raise Malformed(f"{name} is not the aggregate whose root is on chain")
        return aggregate

    def record(self, round: int) -> RoundRecord:
        outcome = self.trail.rounds[round - 1].outcome
        assert outcome
        return RoundRecord.decode(read_hashed(self.source, round_file(round, store.RECORD), outcome.record_hash))

    def features(self) -> Moments | None:
        """As the first round that pooled any has them."""
        pooled = (self.record(it.number).reports.features for it in self.trail.line)
        return next(filter(None, pooled), None) if self.agreement.layout.features else None

    def workings(self, round: int) -> Workings:
        expected = self.record(round).workings_file
        return Workings.decode(read_hashed(self.source, round_file(round, store.WORKINGS), expected))

    def findings(self, round: int) -> Weights:
        expected = self.workings(round).findings_file
        return decode_weights(read_hashed(self.source, round_file(round, store.FINDINGS), expected)) if expected else {}

    def trigger(self, node: int) -> bytes:
        """The trigger behind the last strike on chain against a node, as a safetensors file."""
        for round in reversed(self.trail.line):
            if any(evidence.test is Test.TRIGGER and evidence.node == node for evidence in round.evidence):
                found = self.findings(round.number)
                names = {part: f"backdoor|{node}/{part}" for part in ("target", "mask", "pattern")}
                if found.keys() >= {*names.values()}:
                    return encode_weights({part: found[name] for part, name in names.items()})
        raise NotStored(f"a trigger against node {node}")

    def model_file(self, round: int) -> bytes:
        """The whole model after a round, frozen tensors too, as `safetensors.torch.load_model` takes it."""
        return encode_weights(self.model(round) | self.frozen)

    def decode(self, slot: Slot, data: bytes) -> Answer:
        hiding = self.agreement.terms.aggregation.hiding is not None
        return Answer.decode(self.agreement.layout, slot, data, self.trail.nodes[slot.node].address, hiding)

    def circle(self, round: int) -> Circle:
        trail, opened = self.trail, self.trail.rounds[round - 1]
        members = {node: trail.nodes[node].address for node in opened.selected}
        seed = from_hex(trail.model_hash(opened.parent))
        return Circle(trail.federation.domain, round, members, seed, self.agreement.terms.round_size)

    def grid(self, round: int) -> Grid:
        last = self.parent(round)
        before, after = self.model(self.parent(last) if last else 0), self.model(last)
        return Grid.after(self.agreement.layout, before, after, len(self.trail.rounds[round - 1].selected))

    def signed_answer(self, round: int, node: int) -> Answer:
        name, slot = update_file(round, node), Slot(self.trail.federation.domain, round, node)
        try:
            return self.decode(slot, self.source.read(name))
        except Malformed as error:
            raise Corrupted(f"{name}: {error}") from None

    def answer(self, round: int, node: int) -> Answer:
        answer = self.signed_answer(round, node)
        if answer.root != self.trail.rounds[round - 1].commitments[node]:
            raise Corrupted(f"{update_file(round, node)} is not the update that node {node} committed to")
        return answer

    def answers(self, round: int) -> dict[int, Answer]:
        entries = self.trail.rounds[round - 1].entries
        return {it.node: self.light(self.answer(round, it.node)) for it in entries if it.part is not Part.MISSING}

    def light(self, answer: Answer) -> Answer:
        """Without its update, if a round's updates are too many to hold."""
        if answer.update is None or fits_memory(self.agreement.layout, self.agreement.terms.round_size):
            return answer
        return replace(answer, update=None, shelved=True)

    def updates(self, answers: dict[int, Answer]) -> Updates:
        def update_of(node: int) -> Update:
            light = answers[node]
            whole = self.signed_answer(light.slot.round, node) if light.shelved else light
            if whole.root != light.root or whole.update is None:
                raise Corrupted(f"{update_file(light.slot.round, node)} changed while it was being read")
            return whole.update

        return Updates.gather(
            self.agreement.layout, [node for node, it in answers.items() if it.update or it.shelved], update_of
        )

    def spent(self, round: int, included: Collection[int]) -> int:
        """Epsilon in millionths after a round. Under local privacy an upload that went unused has been seen too.

        No node releases more updates than its budget has turns, however often it is selected.
        """
        if (budget := self.agreement.budget) is None:
            return 0
        trail = self.trail
        turns = trail.most_turns(round, included) if self.agreement.mechanism else trail.most_selections(round)
        return budget.spent(min(turns, budget.turns))

    def turns(self, node: int) -> list[int]:
        return self.trail.nodes[node].standing_turns

    def update(self, round: int, node: int) -> Update | None:
        return self.answer(round, node).update

    def _model(self, round: int, on_chain: str) -> Weights:
        name = round_file(round, store.MODEL)
        expected = self.record(round).model_file if round else self.agreement.first_model_file
        weights, layout = decode_weights(read_hashed(self.source, name, expected)), self.agreement.layout
        if len(weights) != len(layout.tensors) or model_hash(layout, weights) != on_chain:
            raise Malformed(f"{name} is not the model whose hash is on chain")
        return weights
