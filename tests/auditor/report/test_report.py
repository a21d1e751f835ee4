"""The report, in a real browser with no network."""

import json
import shlex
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
    assert page.locator(".verdict").inner_text() == "Verified"
    assert "4 of 12 nodes penalised" in page.locator("h1").inner_text()
    page.locator(".facts li").get_by_role("link", name=f"node {planter['index']}", exact=True).click()
    assert "teach the model a small pattern" in page.locator(":target").inner_text()
    assert page.locator(":target img").evaluate("it => it.naturalWidth") == 8
    assert not page.locator("#round-7").is_visible()
    page.locator(".map").get_by_role("link", name="7", exact=True).click()
    said = page.locator("#round-7").inner_text()
    assert "it replays bit for bit" in said
    assert query("round", demo[0], 7)["transactions"][-1] in said
    absent = page.locator("#round-7 li", has_text="suspended").inner_text()
    assert f"node {planter['index']}" in absent


def test_a_penalised_site_is_told_where_its_money_is_and_its_appeal_command_works(demo, page, tmp_path):
    run = shutil.copytree(demo[0], tmp_path / "my run")
    index = next(it["index"] for it in query("nodes", run) if it["penalties"])
    command("audit", "report", run, "--config", run / "project/federation.toml")
    page.goto((run / "report.html").as_uri())
    assert "slashed" not in page.content().lower()
    assert "is in escrow" in page.locator(f"#node-{index}").inner_text()
    command(*shlex.split(page.locator(f"#node-{index} pre", has_text="appeal").inner_text())[1:])
    after = query("node", run, index)
    assert after["appeals"] == ["YOUR GROUNDS"]
    assert not any("fedledger appeal" in line for line in after["explanation"])


def test_nothing_is_cut_off_on_a_phone_or_lost_in_print(demo, page):
    page.goto((demo[0] / "report.html").as_uri())
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.emulate_media(media="print")
    assert page.locator(".detail:visible").count() == 12 + 15


def test_an_overturn_is_told_at_the_top(page, tmp_path):
    run = tmp_path / "run"
    command("demo", "--cheating-aggregator", "--out", run)
    void, following = query("round", run, 3), query("round", run, 6)
    page.goto((run / "report.html").as_uri())
    said = page.locator(".notice").inner_text()
    assert "Rounds 3 to 5 are void" in said
    assert f"The auditor {void['overturned_by']} proved" in said
    assert void["overturned_in"] in said
    assert "bond of 5 ether was lost" in said
    assert f"The new aggregator, {following['aggregator']}" in said
    assert page.locator(".map td[title='void round']").count() == 9


@pytest.mark.parametrize("name", ["store/rounds/00002/record.json", "chain/journal.jsonl"])
def test_a_tampered_run_says_so_first(demo, page, tmp_path, name):
    run = shutil.copytree(demo[0], tmp_path / "run")
    (run / name).write_bytes((run / name).read_bytes().replace(b"a", b"b", 30))
    command("audit", "report", run, status=1)
    page.goto((run / "report.html").as_uri())
    assert page.locator("body").inner_text().startswith("Failed its audit")
    assert "Verified" not in page.content()


def test_names_stay_text_and_privacy_left_is_shown(tmp_path, page):
    names = ["<script>alert(1)</script>", '"><img src=x onerror=alert(1)>', "{{ 7 * 7 }} مستشفى"]
    sites = "".join(f"[[sites]]\nname = {json.dumps(name)}\n" for name in names)
    run = run_here(project(tmp_path, f'rounds = 2\n[privacy]\nmode = "central"\nepsilon = 2.0\n{sites}', LINEAR)).folder
    assert "is no report" in command("audit", "report", run, "--out", tmp_path / "task.py", status=2).stderr
    command("audit", "report", run)
    page.goto((run / "report.html").as_uri())
    assert page.locator("table.list bdi").all_inner_texts() == names
    assert "Epsilon 2 is spent of 2, and 0 is left" in page.locator(".facts").inner_text()
