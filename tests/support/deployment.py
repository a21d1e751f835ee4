"""A deployment in one process: the real chain, server, nodes and auditors over HTTP, driven step by step."""

from contextlib import ExitStack, contextmanager, suppress

from fedledger.aggregator.api.server import Server
from fedledger.aggregator.deployment import FederationDeployer
from fedledger.aggregator.round_loop import Aggregator
from fedledger.algorithms.factory import load_project
from fedledger.auditor.locator import FederationLocator
from fedledger.auditor.watch import Watcher
from fedledger.config.schema import Config
from fedledger.contracts.connection import Connection
from fedledger.contracts.embedded.chain import EmbeddedChain
from fedledger.contracts.embedded.rpc import Rpc
from fedledger.contracts.federation import Federation
from fedledger.contracts.ledger import Ledger
from fedledger.errors import Unreachable
from fedledger.node.service import NodeService
from fedledger.reporting.progress import silent
from fedledger.storage.run_directory import RunDirectory
from fedledger.transport.http_client import AggregatorClient
from fedledger.transport.http_server import Listener, serve
from fedledger.transport.retry import retry_until_reachable

from support.chain import AGGREGATOR, AUDITORS, EVERYONE, NODES, OWNER
from support.projects import project
from support.proxy import proxy

TINY = """
import torch
from torch import nn

def model():
    return nn.Linear(4, 2)

def dataset(node):
    return [0]

def train(model, dataset, node):
    model.weight.data += torch.randn(2, 4)
"""


class Paused(Exception):
    """Ends the aggregator's loop between two rounds."""


class Deployment:
    """Every party dials the chain through the proxy `rpc`, and the aggregator through the proxy `http`."""

    def __init__(self, held, folder, config, task, admitted):
        self._held, self.path = held, folder
        self.config = Config.load(project(folder, config, *task))
        EmbeddedChain.create(folder / "chain", EVERYONE)
        self.chain = held.enter_context(EmbeddedChain.open(folder / "chain"))
        rpc = Rpc(self.chain)
        self.rpc = held.enter_context(proxy(held.enter_context(serve(rpc.app(), Listener())), seed=1))
        self.http = held.enter_context(proxy("", seed=2))
        self.folder = RunDirectory(folder / "federation")
        held.enter_context(self.folder.claim())
        self.federation = FederationDeployer(load_project(self.config)).deploy(
            Connection(rpc), self.folder, OWNER, AGGREGATOR.address, [AUDITORS[0].address]
        )
        self._ledger = Ledger(self.federation)
        count = admitted or self.config.terms.nodes
        self.federation.admit(OWNER, [node.address for node in NODES[:count]])
        self.sites = [self.site(index) for index in range(count)]
        for site in self.sites:
            site.step()
        self.start_aggregator(AGGREGATOR)

    @property
    def ledger(self):
        """The truth, read without a proxy."""
        self._ledger.refresh()
        return self._ledger

    def own_trail(self):
        return retry_until_reachable(lambda: Ledger(Federation(Connection.to(self.rpc.url), self.federation.address)))

    def site(self, index, folder=None, relay=True):
        return NodeService(
            self.config, self.own_trail(), NODES[index], self.path / (folder or f"node-{index}"), None, relay
        )

    def start_aggregator(self, key):
        self.aggregator = Aggregator(load_project(self.config), self.own_trail(), self.folder, key)
        self.http.target = self._held.enter_context(serve(Server(self.aggregator).app(), Listener()))
        self.federation.send(key, "announce", self.http.url)
        self.aggregator.post_bond()

    def target(self, key):
        return FederationLocator.named(self.rpc.url, self.federation.address, key, home=self.path / key.address)

    def watcher(self, key=AUDITORS[0]):
        return Watcher(self.target(key), key, self.config, self.path / f"{key.address}.html", silent)

    def client(self, key):
        return AggregatorClient(self.http.url, self.federation.domain, key)

    def wait(self, seconds):
        self.chain._clock_offset += seconds

    def train(self, rounds=None, sites=None, attempts=1):
        """Runs some more rounds, or all. Each site takes up to `attempts` steps, and then the deadline passes."""
        last = rounds and len(self.ledger.rounds) + rounds

        def gather(round):
            for _ in range(attempts):
                for site in self.sites if sites is None else sites:
                    site.step()
                if len(self.aggregator.inbox.submissions(round)) == len(round.selected):
                    return
            self.wait(self.config.terms.deadline_seconds)

        def pause(*_):
            if last and len(self.aggregator.ledger.rounds) >= last and not self.aggregator.ledger.open_round:
                raise Paused

        for left in reversed(range(attempts)):
            try:
                with suppress(Paused):
                    self.aggregator.run(gather, pause)
                return
            except Unreachable:
                if not left:
                    raise


@contextmanager
def deployment(folder, config, *task, admitted=None):
    with ExitStack() as held:
        yield Deployment(held, folder, config, task or [TINY], admitted)
