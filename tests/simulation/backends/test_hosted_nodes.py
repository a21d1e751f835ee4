"""Under `run`, a node's outbox and the store share each submission's file."""

import errno
import os

import pytest

from fedledger.lab import run_federation

from support.projects import LINEAR, project


def refuse_link(*_):
    raise OSError(errno.EXDEV, "Invalid cross-device link")


@pytest.mark.parametrize(("link", "names"), [(os.link, 2), (refuse_link, 1)])
def test_a_submission_is_stored_once_where_links_are_possible(tmp_path, monkeypatch, link, names):
    monkeypatch.setattr(os, "link", link)
    config = project(tmp_path, 'nodes = 2\nrounds = 3\n[aggregation]\nrule = "mean"', LINEAR)
    run = run_federation(config, tmp_path / "run", workers=1)
    assert run.verdict.verified
    stored = sorted(run.folder.glob("store/rounds/*/updates/0.update"))
    assert [path.stat().st_nlink for path in stored] == [1, 1, names]
