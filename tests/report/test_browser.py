"""report.html in headless Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from klrepro.analysis.study import analyse
from klrepro.report.browser import build_browser, unpack
from klrepro.report.render import write_reports
from records import write_record

HOSTILE = (
    '</script><img src="http://127.0.0.1:1/x" onerror="window.hacked=1"><script>window.hacked=1</script>' + "w" * 300
)
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def right(gold):
    return f"#### {gold}", "stop"


def wrong(gold):
    return HOSTILE, "length"


def misformatted(gold):
    return f"It is {gold}.", "stop"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    results, sizes = tmp_path_factory.mktemp("results"), "data.test=30 data.dev=4"
    before, after = [right] * 4 + [wrong] * 26, [wrong] + [right] * 26 + [misformatted] * 2 + [wrong]
    write_record(results, strict=(before, before, after), settings=sizes)
    write_record(results, arm="grpo", seed=7, strict=(3, 4, 5), settings=sizes)
    write_reports(results / "mini", {"generated-test-0000": "<b>A question?</b>", "elsewhere": "Not this study's."})
    return results / "mini"


@pytest.fixture(scope="module")
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=[*QUIET, "--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def page(chromium, folder):
    page, complaints, requests = chromium.new_page(viewport={"width": 360, "height": 700}), [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.goto((folder / "report.html").as_uri())
    expect(page.locator("#count")).to_have_text("1 to 20 of 30 problems", timeout=60_000)
    yield page
    assert complaints == []
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    page.close()


def test_the_filters_choose_the_right_problems(page):
    for outcome, count in {"fixed": "1 to 20 of 23", "broken": "1 to 1 of 1", "misformatted": "1 to 2 of 2"}.items():
        page.select_option("#outcome", outcome)
        expect(page.locator("#count")).to_have_text(f"{count} problems")
    expect(page.locator("article").first).to_contain_text("generated-test-0027")
    page.select_option("#outcome", "truncated")
    page.select_option("#epoch", "1")
    page.click("#next")
    expect(page.locator("#count")).to_have_text("21 to 26 of 26 problems")
    page.select_option("#arm", "grpo")
    expect(page.locator("#count")).to_have_text("0 problems")
    expect(page.locator("#seed")).to_have_value("7")


def test_hostile_output_is_shown_as_text(page):
    first = page.locator("article").first
    assert first.locator("pre").all_text_contents()[1] == HOSTILE
    expect(first).to_contain_text("<b>A question?</b>")
    assert page.evaluate("[window.hacked, document.querySelectorAll('#answers img').length]") == [None, 0]


def test_it_is_readable_at_phone_width(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth && image.width)")
    assert len(widths) >= 10
    assert min(widths) > 300


def test_what_does_not_fit_is_left_out_last_and_said(folder):
    study = analyse(folder)
    whole = build_browser(study, {"generated-test-0001": "?", "elsewhere": "?"})
    cut = build_browser(study, {}, budget=sum(len(chunk.packed) for chunk in whole.chunks) - 1)
    kept = [(chunk.arm, chunk.epoch) for chunk in cut.chunks]
    assert kept == [("kl_ppo", 0), ("kl_ppo", 2), ("grpo", 0), ("grpo", 2), ("kl_ppo", 1)]
    assert "holds 5 of the 6 test evaluations" in cut.omissions
    assert ("not at hand" in cut.omissions, "not at hand" in whole.omissions) == (True, False)
    assert list(unpack(whole.questions)) == ["generated-test-0001"]


def test_the_verdicts_need_no_sideways_scrolling_on_a_phone(page):
    verdicts = page.locator(".table", has=page.locator("th", has_text="Verdict"))
    assert verdicts.evaluate("table => table.scrollWidth - table.clientWidth") == 0
