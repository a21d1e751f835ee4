import pytest
from hypothesis import HealthCheck, settings

from support.projects import fedledger

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo's folder and what it printed. Tests that change the folder work on a copy."""
    folder = tmp_path_factory.mktemp("demo") / "run"
    return folder, fedledger("demo", "--out", folder).stdout
