import pytest

from support.chain import Consortium, anvil, embedded


@pytest.fixture(scope="module", params=["embedded", "anvil"])
def network(request, tmp_path_factory):
    """One suite runs on both chains. Each test deploys its own contract."""
    with embedded(tmp_path_factory.mktemp("chain")) if request.param == "embedded" else anvil() as started:
        yield started


@pytest.fixture
def consortium(network):
    return Consortium(network)
