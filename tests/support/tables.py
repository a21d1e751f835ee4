"""Tables for tests, and a federation on them with the real parties and messages, but no chain."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import tomli_w

from fedledger.algorithms.algorithm import SiteContext
from fedledger.config.schema import Config
from fedledger.crypto.eip712 import Domain
from fedledger.protocol.channel import RecordedChannel
from fedledger.protocol.document import NO_HASH
from fedledger.protocol.round_context import RoundContext
from fedledger.storage.write_ahead_log import WriteAheadLog
from fedledger.tables.algorithm import TableAlgorithm

from support.chain import NODES

FEATURES = ["age", "income", "region", "debt", "job"]
LABELS = {"binary": "late", "multiclass": "grade", "regression": "loss"}


def loans(rows=600, seed=0, label="late"):
    """Numbers and categories, both with missing values, and a label of any kind that depends on all of them."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "id": [f"person-{seed}-{row:05}" for row in range(rows)],
            "age": rng.integers(18, 80, rows).astype(float),
            "income": np.round(rng.lognormal(10, 0.6, rows), 2),
            "region": rng.choice(["North", "South", "East", "West", "Islands"], rows),
            "debt": np.round(rng.normal(0, 1, rows), 4),
            "job": rng.choice(["clerk", "nurse", "farmer"], rows),
        }
    )
    risk = frame.debt + 1.5 * frame.region.isin(["South", "Islands"]) - (frame.age - 50) / 25 + (frame.job == "nurse")
    risk += rng.normal(0, 0.7, rows) - np.log(frame.income) + 10
    frame.loc[rng.random(rows) < 0.1, "income"] = np.nan
    frame.loc[rng.random(rows) < 0.1, "job"] = None
    labels = {
        "late": (risk > 1).astype(int),
        "grade": np.array(["low", "mid", "high"])[np.digitize(risk, [0.2, 1.6])],
        "loss": np.round(100 + 20 * risk, 3),
    }
    return frame.assign(**{label: labels[label]})


def write_project(folder, sites, algorithm="boosted-trees", test=None, table=None, **settings):
    """Writes each site's frame, or its pair of training and test frames, and a config. Returns the config's path."""
    folder.mkdir(parents=True, exist_ok=True)

    def saved(frame, name):
        frame.to_csv(folder / name, index=False)
        return name

    listed = []
    for index, frames in enumerate(sites):
        train, *tests = frames if isinstance(frames, tuple) else (frames,)
        listed.append({"name": f"site-{index}", "data": saved(train, f"{index}.csv")})
        if tests:
            listed[-1]["test"] = saved(tests[0], f"{index}-test.csv")
    table = dict(table or {}) | ({} if test is None else {"test": saved(test, "test.csv")})
    config = {"algorithm": algorithm, "table": table, "sites": listed, **settings}
    (folder / "federation.toml").write_text(tomli_w.dumps(config), "utf-8")
    return folder / "federation.toml"


def in_parts(frame, *ends):
    """Divides a frame's rows at some positions."""
    return [frame.iloc[first:stop] for first, stop in zip([0, *ends], [*ends, len(frame)], strict=True)]


def by_columns(train, test, *groups, seed=0):
    """Gives each group of columns to one site, with the identifier, and shuffles every site's rows."""
    return [
        tuple(frame[["id", *group]].sample(frac=1, random_state=seed + index) for frame in (train, test))
        for index, group in enumerate(groups)
    ]


@dataclass(frozen=True)
class _Agreed:
    terms: object


@dataclass
class Chainless:
    """Runs rounds as the aggregator does. `traffic` has each step, site, request and reply."""

    config_path: object
    models: list = field(default_factory=list)
    traffic: list = field(default_factory=list)

    def __post_init__(self):
        self.algorithm, self.config = TableAlgorithm(), Config.load(self.config_path)
        self.projects = [self.algorithm.load(self.config) for _ in self.config.data]
        self.models.append(self.algorithm.starting_point(self.projects[0], None).weights)

    def model(self, round):
        return self.models[round]

    def parent(self, round):
        return round - 1

    def context(self, round):
        members = {index: NODES[index].address for index in range(len(self.projects))}
        domain = Domain(1, NODES[0].address)
        return RoundContext(_Agreed(self.config.terms), domain, round, members, NODES[0].address, NO_HASH, self)

    def folder(self, site):
        return self.config.path.parent / f"site-{site}"

    def party(self, site, round):
        log = WriteAheadLog(self.folder(site) / "stages")
        context = SiteContext(self.context(round), site, self.config.data[site], NODES[site], log, self.folder(site))
        return self.algorithm.party(self.projects[site], context)

    def restart(self, site):
        """Makes a site forget all that is not on its disk."""
        self.projects[site] = self.algorithm.load(self.config)

    def ask(self, round, step, requests):
        replies = {site: self.party(site, round).respond(step, request) for site, request in requests.items()}
        self.traffic += [(step, site, requests[site], reply) for site, reply in replies.items()]
        return replies

    def train(self):
        """Runs the agreed rounds, and returns the last model."""
        for round in range(len(self.models), self.config.terms.rounds + 1):
            context = self.context(round)
            self.transcript = self.algorithm.exchange(context, RecordedChannel(self, None, round))
            self.payloads = {site: self.party(site, round).payload(None) for site in context.members}
            self.algorithm.contributors(context, self.transcript, self.payloads)
            self.models.append(self.algorithm.replay(context, self.transcript))
        return self.models[-1]

    def model_file(self):
        return self.algorithm.exported(self.config.terms, self.train())

    def metrics(self):
        return self.algorithm.evaluator(self.projects[0], {}).metrics(self.train())
