"""The one retry loop."""

import pytest

from fedledger.errors import Denied, Unreachable
from fedledger.transport import retry as retrying
from fedledger.transport.retry import retry, retry_until_reachable


@pytest.fixture
def slept(monkeypatch):
    pauses = []
    monkeypatch.setattr(retrying.time, "sleep", pauses.append)
    return pauses


def failing(*failures):
    remaining = list(failures)

    def attempt():
        if remaining:
            raise remaining.pop(0)
        return "done"

    return attempt


def test_the_last_failure_is_raised_once_the_pauses_are_used_up(slept):
    with pytest.raises(Unreachable, match="third"):
        retry(failing(*map(Unreachable, ("first", "second", "third"))), (1, 2), lambda _: True)
    assert slept == [1, 2]


def test_an_outage_is_waited_out_and_a_refusal_is_not(slept):
    assert retry_until_reachable(failing(*[Unreachable("down")] * 50)) == "done"
    with pytest.raises(Denied):
        retry_until_reachable(failing(Denied("no")))
    assert len(slept) == 50
