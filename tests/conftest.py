"""Settings for the whole suite: Hypothesis profiles, the `slow` mark, the rule on skips in CI, and the demo's run."""

import os

import pytest
from hypothesis import HealthCheck, settings

from support.projects import fedledger

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("random", settings.get_profile("seeded"), derandomize=False, max_examples=200)
settings.load_profile("seeded")

# A test module that imports one of these runs whole federations, other processes or long random sequences.
SLOW_IMPORTS = {
    "cell",
    "command",
    "deployment",
    "fedledger",
    "query",
    "run_federation",
    "run_here",
    "run_on",
    "run_state_machine_as_test",
    "subprocess",
}
# So does a test whose id holds one of these. The contracts' tests run on the embedded chain too.
SLOW_IDS = (
    "anvil",
    "aggregator/api/",
    "aggregator/provisioning/",
    "tables/columns/",
    "tables/rows/",
    "test_fed_dsd",
    "test_real_node",
    "test_referee",
    "test_state_codec",
    "tests/examples/",
    "tests/lab/",
    "tests/simulation/",
)


def pytest_itemcollected(item):
    slow_id = any(part in item.nodeid for part in SLOW_IDS)
    if slow_id or SLOW_IMPORTS & vars(item.module).keys() or "demo" in item.fixturenames:
        item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    return _fail_if_skipped(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    return _fail_if_skipped(report)


def _fail_if_skipped(report):
    """With FEDLEDGER_NO_SKIPS set, as in CI, only a test that needs a GPU may skip."""
    if report.skipped and os.environ.get("FEDLEDGER_NO_SKIPS") and "needs a GPU" not in str(report.longrepr):
        report.outcome = "failed"
        report.longrepr = f"only GPU tests may skip here: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo's folder and what it printed. Tests that change the folder work on a copy."""
    folder = tmp_path_factory.mktemp("demo") / "run"
    return folder, fedledger("demo", "--out", folder).stdout
