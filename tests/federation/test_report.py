"""The report, in a real browser with no network."""

import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

from support.projects import LINEAR, command, project, query, run_here

pytestmark = [
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium"),
    pytest.mark.xdist_group("demo"),
]


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        opened, complaints = browser.new_context(offline=True).new_page(), []
        for event in ("console", "pageerror", "requestfailed", "dialog"):
            opened.on(event, complaints.append)
        yield opened
        browser.close()
    assert complaints == []


def test_a_reader_clicks_through_to_the_backdoors_evidence(demo, page):
    planter = next(
        it for it in query("nodes", demo[0]) if it["penalties"] and it["penalties"][0]["offence"] == "backdoor"
    )
    page.goto((demo[0] / "report.html").as_uri())
    assert page.locator("h1").inner_text() == "Verified"
    page.locator("header").get_by_role("link", name=f"node {planter['index']}", exact=True).click()
    assert "teach the model a small pattern" in page.locator(":target").inner_text()
    assert page.locator(":target img").evaluate("it => it.naturalWidth") == 8
    assert not page.locator("#round-7").is_visible()
    page.locator(".map").get_by_role("link", name="7", exact=True).click()
    said = page.locator("#round-7").inner_text()
    assert "it replays bit for bit" in said
    assert query("round", demo[0], 7)["transactions"][-1] in said


@pytest.mark.parametrize("name", ["store/rounds/00002/record.json", "chain/journal.jsonl"])
def test_a_tampered_run_says_so_first(demo, page, tmp_path, name):
    run = shutil.copytree(demo[0], tmp_path / "run")
    (run / name).write_bytes((run / name).read_bytes().replace(b"a", b"b", 30))
    command("audit", "report", run, status=1)
    page.goto((run / "report.html").as_uri())
    assert page.locator("body").inner_text().startswith("Failed its audit")


def test_names_stay_text_and_privacy_left_is_shown(tmp_path, page):
    names = ["<script>alert(1)</script>", '"><img src=x onerror=alert(1)>', "{{ 7 * 7 }} مستشفى"]
    sites = "".join(f"[[sites]]\nname = {json.dumps(name)}\n" for name in names)
    run = run_here(project(tmp_path, f'rounds = 2\n[privacy]\nmode = "central"\nepsilon = 2.0\n{sites}', LINEAR)).folder
    assert "is no report" in command("audit", "report", run, "--out", tmp_path / "task.py", status=2).stderr
    command("audit", "report", run)
    page.goto((run / "report.html").as_uri())
    assert page.locator("table.list bdi").all_inner_texts() == names
    assert "Epsilon 2 is spent of 2, and 0 is left" in page.locator("header").inner_text()
