"""The report as a file, without a browser."""

import pytest

from fedledger.auditor.report.page import write_report

from support.deployment import deployment


@pytest.mark.parametrize("skipped", [{}, {"screens": "needs the task"}])
def test_a_verdict_without_a_fault_has_a_page_while_the_aggregator_is_down(tmp_path, skipped):
    with deployment(tmp_path, 'nodes = 1\nrounds = 1\n[aggregation]\nrule = "mean"') as live:
        live.train()
        verdict = live.watcher().verifier.follow(lambda *_: None)
    write_report(tmp_path / "report.html", verdict.model_copy(update={"skipped": skipped}), None)
    assert "it has only the verdict" in (tmp_path / "report.html").read_text("utf-8")
