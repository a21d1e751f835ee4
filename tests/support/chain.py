"""A federation's contract on the embedded chain, with every party's key."""

import numpy as np
from eth_account import Account

from fedledger.accounting import Mechanism
from fedledger.agreement import Agreement, Policy
from fedledger.answer import Answer, Slot
from fedledger.config import Terms
from fedledger.contracts.connection import Connection
from fedledger.contracts.embedded.rpc import Rpc
from fedledger.contracts.federation import Federation
from fedledger.contracts.trail import Trail
from fedledger.contracts.values import Hashes, Outcome, wei
from fedledger.document import NO_HASH, sha256
from fedledger.record import Entry, Kernel, Part
from fedledger.update import Update

from support.arrays import layout_of

LAYOUT = layout_of(1300, 5)
STAKE = wei(1)
WAIT = 1000


def key(name):
    return Account.from_key(sha256(name.encode()))


OWNER, AGGREGATOR, STRANGER = key("owner"), key("aggregator"), key("stranger")
AUDITORS = [key(f"auditor {seat}") for seat in range(3)]
NODES = [key(f"node {index}") for index in range(20)]
EVERYONE = [account.address for account in (OWNER, AGGREGATOR, STRANGER, *AUDITORS, *NODES)]


class Consortium:
    def __init__(self, chain, nodes=4, admitted=True, **terms):
        self.chain = chain
        terms = Terms.model_validate({"nodes": nodes, "rounds": 12, "money": {"wait_seconds": WAIT}} | terms)
        agreement = Agreement(
            terms=terms,
            code=NO_HASH,
            validation=NO_HASH,
            layout=LAYOUT,
            first_model_file=NO_HASH,
            frozen_file=None,
            policy=Policy(),
            mechanism=Mechanism.for_terms(terms),
        )
        hashes = Hashes(**dict.fromkeys(Hashes.model_fields, NO_HASH))
        auditors = [auditor.address for auditor in AUDITORS]
        self.federation = Federation.deploy(
            Connection(Rpc(chain)), OWNER, agreement, hashes, AGGREGATOR.address, auditors
        )
        self.send, self.read = self.federation.send, self.federation.read
        if admitted:
            self.federation.admit(OWNER, [node.address for node in NODES[:nodes]], staked=True)
        self._trail = Trail(self.federation)

    @property
    def trail(self):
        self._trail.refresh()
        return self._trail

    def wait(self, seconds):
        self.chain._clock_offset += seconds

    def balance(self, address):
        return self.federation.connection.web3.eth.get_balance(address)

    def answer(self, round, node, signer=None):
        update = Update.quantise(LAYOUT, np.random.default_rng([round, node]).normal(size=LAYOUT.size))
        return Answer.sign(LAYOUT, Slot(self.federation.domain, round, node), update, signer or NODES[node])

    def open(self, selected=None):
        trail = self.trail
        active = [node.index for node in trail.nodes if node.status == "active"]
        number, selected = len(trail.rounds) + 1, active if selected is None else selected
        self.federation.open_round(AGGREGATOR, number, trail.block, [NO_HASH] * 3, selected)
        return number, selected

    def finalise(self, number, nodes, evidence=(), excluded=(), **outcome):
        entries = [Entry(node=node, part=Part.EXCLUDED if node in excluded else Part.INCLUDED) for node in nodes]
        hashes = dict.fromkeys(("aggregate_root", "model_hash", "record_hash", "evidence_root"), sha256(bytes(number)))
        fields = {"round": number, "kernel": Kernel.WEIGHTED_SUM, "trim": 0, "epsilon": 0} | hashes | outcome
        self.federation.finalise(AGGREGATOR, Outcome(**fields), entries, list(evidence))

    def round(self, *evidence, selected=None, **options):
        number, selected = self.open(selected)
        self.federation.seal(AGGREGATOR, number, [self.answer(number, node) for node in selected])
        self.finalise(number, selected, evidence, **options)
