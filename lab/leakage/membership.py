"""Attacks that tell the victim's training examples from those of its examples that it held back."""

import numpy as np
import torch
from pydantic import Field
from scipy.stats import norm
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.model_selection import KFold
from torch import Tensor, nn

from fedledger.lab.leakage.simulator import Leak, LeakageSimulator, ObservedModels, PrivacyAttack
from fedledger.protocol.layout import Array, Weights, apply_delta
from fedledger.training.task import Examples


def judged(truth: Array, scores: Array) -> Leak:
    """`auc_low` and `auc_high` bound a 95% interval (Hanley and McNeil 1982)."""
    scores = np.nan_to_num(scores)
    auc, (false, true, _) = float(roc_auc_score(truth, scores)), roc_curve(truth, scores, drop_intermediate=False)
    ins, outs = int(truth.sum()), int((~truth).sum())
    spread = auc * (1 - auc) + (ins - 1) * (auc / (2 - auc) - auc**2) + (outs - 1) * (2 * auc**2 / (1 + auc) - auc**2)
    margin = 1.96 * float(np.sqrt(max(spread, 0) / (ins * outs)))
    bounds = {"auc_low": max(0, auc - margin), "auc_high": min(1, auc + margin)}
    return Leak({"auc": auc, **bounds, "tpr_at_1_percent": float(true[false <= 0.01].max())})


def forest() -> RandomForestClassifier:
    return RandomForestClassifier(100, min_samples_leaf=5, random_state=0)


class Membership(PrivacyAttack):
    records: int = Field(default=1000, ge=8, description="use how many of the victim's examples to judge, 8 or more")

    def scores(self, bench: LeakageSimulator) -> Array:
        raise NotImplementedError

    def run(self, bench: LeakageSimulator) -> Leak:
        return judged(self.members(bench.history()), self.scores(bench))

    def members(self, history: ObservedModels) -> Array:
        return history.members[: self.records].numpy()

    def examples(self, bench: LeakageSimulator) -> Examples:
        return bench.victim[0][: self.records], bench.victim[1][: self.records]

    @torch.no_grad()
    def logits(self, bench: LeakageSimulator, weights: Weights) -> Tensor:
        model = bench.model(weights)
        return torch.cat([bench.logits(model, part) for part in self.examples(bench)[0].split(256)]).double()

    def confidence(self, bench: LeakageSimulator, weights: Weights) -> Array:
        """The true class's log odds."""
        logits, labels = self.logits(bench, weights), self.examples(bench)[1][:, None]
        odds = logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -torch.inf).logsumexp(1)
        return odds.nan_to_num(0, 1e6, -1e6).numpy()


class LossThreshold(Membership):
    """The lower the final model's loss, the likelier a member (Yeom 2018)."""

    def scores(self, bench: LeakageSimulator) -> Array:
        return self.confidence(bench, bench.history().final)


class ShadowModels(Membership):
    """A classifier of the final model's outputs, trained on shadow runs and on other records (Shokri 2017)."""

    shadows: int = Field(default=8, ge=2, multiple_of=2, description="use an even number of shadow runs, such as 8")

    def scores(self, bench: LeakageSimulator) -> Array:
        def features(history: ObservedModels) -> Array:
            ranked = self.logits(bench, history.final).softmax(1).nan_to_num().sort(descending=True).values[:, :3]
            return np.column_stack([self.confidence(bench, history.final), ranked, self.examples(bench)[1]])

        shadows = self.shadow_runs(bench)
        known, truths = np.array([features(it) for it in shadows]), np.array([self.members(it) for it in shadows])
        return _crossed(known, truths, features(bench.history()))

    def shadow_runs(self, bench: LeakageSimulator) -> list[ObservedModels]:
        return [bench.history(draw) for draw in range(1, self.shadows + 1)]


class Lira(ShadowModels):
    """A likelihood ratio for each record, from shadow runs with it and without it (Carlini 2022)."""

    def scores(self, bench: LeakageSimulator) -> Array:
        shadows, seen = self.shadow_runs(bench), self.confidence(bench, bench.history().final)
        signals = np.array([self.confidence(bench, it.final) for it in shadows])
        inside = np.array([self.members(it) for it in shadows])

        def likelihood(side: Array) -> Array:
            """With few shadows, all records share one variance."""
            own = np.where(side, signals, np.nan)
            centres = np.nanmean(own, 0)
            density: Array = norm.logpdf(seen, centres, np.nanstd(own - centres) or 1)
            return density

        ratio: Array = likelihood(inside) - likelihood(~inside)
        return ratio


class WhiteBox(Membership):
    """Losses and gradient norms on the victim's last few models; some members are known (Nasr 2019)."""

    def scores(self, bench: LeakageSimulator) -> Array:
        history = self.watched(bench)
        features = np.column_stack([self.features(bench, weights) for weights in history.seen])
        return _crossed(features[None], self.members(history)[None], features)

    def watched(self, bench: LeakageSimulator) -> ObservedModels:
        return bench.history()

    def features(self, bench: LeakageSimulator, weights: Weights) -> Array:
        confidence, model, norms = self.confidence(bench, weights), bench.model(weights), []
        for example, label in zip(*self.examples(bench), strict=True):
            loss = nn.functional.cross_entropy(bench.logits(model, example[None]), label[None])
            grads = torch.autograd.grad(loss, bench.trained(model)[-4:], materialize_grads=True)
            norms.append([float(slope.norm().nan_to_num(0, 0)) for slope in grads])
        return np.column_stack([confidence, norms])


class ActiveWhiteBox(WhiteBox):
    """Also raises the loss on the records in the last rounds, to see whose training lowers it (Nasr 2019)."""

    rate: float = Field(default=0.1, gt=0, description="use the step of the gradient ascent, such as 0.1")

    def watched(self, bench: LeakageSimulator) -> ObservedModels:
        def ascend(weights: Weights, rounds_left: int) -> Weights:
            if rounds_left >= 5:
                return weights
            model, (inputs, labels) = bench.model(weights), self.examples(bench)
            loss = nn.functional.cross_entropy(bench.logits(model, inputs), labels)
            grads = torch.autograd.grad(loss, bench.trained(model), materialize_grads=True)
            return apply_delta(
                bench.layout, weights, self.rate * torch.cat([it.flatten() for it in grads]).cpu().numpy()
            )

        return bench.federate(0, ascend)


def _crossed(known: Array, truths: Array, seen: Array) -> Array:
    """Scores each record of `seen` by a classifier that has met only other records. `known` has a row for each run."""
    scores = np.zeros(len(seen))
    for met, held in KFold(4, shuffle=True, random_state=0).split(seen):
        fitted = forest().fit(np.concatenate(known[:, met]), truths[:, met].ravel())
        scores[held] = fitted.predict_proba(seen[held]) @ fitted.classes_
    return scores
