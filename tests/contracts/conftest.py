import pytest

from fedledger.contracts.embedded.chain import EmbeddedChain

from support.chain import EVERYONE, Consortium


@pytest.fixture
def chain(tmp_path):
    EmbeddedChain.create(tmp_path, EVERYONE)
    with EmbeddedChain.open(tmp_path) as opened:
        yield opened


@pytest.fixture
def consortium(chain):
    return Consortium(chain)
