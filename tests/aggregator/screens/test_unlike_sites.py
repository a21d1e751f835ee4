"""Honest sites whose updates are alike by design, or whose models any faint pattern nearly turns."""

from fedledger.aggregator.screens.sybil.screen import Sybil
from fedledger.auditor.locator import FederationLocator
from fedledger.protocol.agreement import Policy
from fedledger.protocol.round_record import EvidenceKind

from support.projects import DIGITS, VALIDATION, project, run_here
from support.screening import Rounds

SHIFTED = """
site = torch.arange(len(labels))[:, None] % 5
images = (images * (1 - 0.15 * site) + 0.2 * site).view(-1, 1, 8, 8)
images = nn.functional.interpolate(images, 16, mode="bilinear")

def model():
    hidden = [nn.Linear(256, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, 10))
"""
# Nodes 0 and 1 hold the same examples.
ONE_DATA_SET = "def dataset(node): return share(max(node.index, 1), node.count)"


def test_sites_with_shifted_features_and_batch_normalisation_get_no_strike_and_are_seldom_left_out(tmp_path):
    config = 'nodes = 5\naggregation.screens = ["backdoor"]\ntraining = { batch_size = 16, learning_rate = 0.05 }'
    rounds = Rounds(tmp_path, config, DIGITS, VALIDATION, SHIFTED).play(12)
    scores = [score for measured in rounds.measurements for score in measured["backdoor"].scores.values()]
    assert max(scores) < Policy().trigger_from
    # Of 60 updates. It is 14 if a blend counts for all of its effect.
    assert sum(map(len, rounds.left_out.values())) <= 5


def test_under_scaffold_the_sybil_screen_judges_only_copies_and_says_so(tmp_path):
    def sybil_scores(scaffold):
        settings = f'nodes = 6\nrounds = 5\naggregation.screens = ["sybil"]\ntraining.scaffold = {scaffold}'
        locator = FederationLocator.named(run_here(project(tmp_path / scaffold, settings, DIGITS, ONE_DATA_SET)).folder)
        return locator.required_store(locator.ledger()).private_record(5).measurements["sybil"]

    plain, corrected = sybil_scores("false"), sybil_scores("true")
    assert EvidenceKind.SHARED_DATA in {pair.test for pair in plain.pairs}
    assert EvidenceKind.SHARED_DATA not in {pair.test for pair in corrected.pairs}
    assert "only copies are judged" in Sybil().caveat(corrected, Policy())
