"""report.html in headless Chromium."""

import os
import re
import shutil
from functools import partial

import pytest
from playwright.sync_api import expect, sync_playwright

from klrepro.results.analysis.study import analyse
from klrepro.results.report.browser import build_browser, decompress
from klrepro.results.report.render import write_reports
from klrepro.results.verify.study import verify_study
from klrepro.tasks.generated import generate_splits
from records import write_record

HOSTILE = (
    '</script><img src="http://127.0.0.1:1/x" onerror="window.hacked=1"><script>window.hacked=1</script>' + "w" * 300
)
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def right(gold):
    return f"#### {gold}", "stop"


def wrong(gold):
    return HOSTILE, "length"


def mistaken(gold):
    return f"#### 9{gold}", "stop"


def misformatted(gold):
    return f"It is {gold}.", "stop"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """At the size of the claim, so that it has a verdict. Of 264 answers that become right, 64 had the number."""
    results = tmp_path_factory.mktemp("results")
    rest = [mistaken] * 500
    before = [right] * 475 + [misformatted] * 64 + [mistaken] * 254 + [wrong] * 26 + rest
    after = [wrong] + [right] * 738 + [misformatted] * 2 + [mistaken] * 78 + rest
    for seed in (1, 2, 3):
        write_record(results, "paper", seed=seed, strict=(before, before, after), settings="")
    write_record(results, "paper", "grpo", 3, (475, 480, 500), settings="")
    stop = {"status": "stopped", "epochs": 2, "events": [(2, "stopped", {})]}
    write_record(results, "paper", "grpo", 7, (475, 478), settings="", **stop)
    write_record(results, "paper", "no_kl", 1, (475,), settings="", status="unfinished", epochs=2)
    write_reports(results / "paper", {"gsm8k-test-0000": "<b>A question?</b>", "elsewhere": "Not this study's."})
    return results / "paper"


@pytest.fixture(scope="module")
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        if os.environ.get("CI"):
            pytest.fail("Chromium is not on PATH")
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=[*QUIET, "--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def page(chromium, folder):
    page = chromium.new_page(viewport={"width": 390, "height": 700})
    complaints = []
    requests = []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.goto((folder / "report.html").as_uri())
    expect(page.locator("#count")).to_have_text("1 to 10 of 1319 problems", timeout=60_000)
    yield page
    assert complaints == []
    loaded = {url.partition("#")[0] for url in requests if not url.startswith("data:")}
    assert loaded == {(folder / "report.html").as_uri()}
    page.close()


def choose(page, **values):
    for key, value in values.items():
        page.select_option(f"#{key}", value)


def expect_shown(page, count, **values):
    expect(page.locator("#count")).to_have_text(f"{count} problems")
    assert {key: page.input_value(f"#{key}") for key in values} == values


def test_the_filters_choose_the_right_problems(page):
    choose(page, outcome="misformatted")
    expect_shown(page, "1 to 2 of 2")
    expect(page.locator("article").first).to_contain_text("gsm8k-test-0739")
    choose(page, outcome="truncated", epoch="1")
    page.click("#next")
    expect_shown(page, "11 to 20 of 26")
    choose(page, arm="grpo")
    expect_shown(page, "0", seed="3", epoch="1")
    for outcome, count in (("right", "1 to 10 of 480"), ("wrong", "1 to 10 of 839"), ("unformatted", "1 to 1 of 1")):
        choose(page, outcome=outcome)
        expect_shown(page, count)


def test_one_problem_is_found_and_followed_through_every_arm_and_epoch(page):
    for words, count in (("a QUESTION", "1 to 1 of 1"), ("test-047", "1 to 10 of 10"), ("0476", "1 to 1 of 1")):
        page.fill("#search", words)
        expect_shown(page, count)
    page.click("a.problem")
    expect(page.locator("#answers h3")).to_have_text(["kl_ppo, seed 1", "no_kl, seed 1 (unfinished)", "grpo, seed 3"])
    marks = page.locator("#answers .sides > div").evaluate_all("sides => sides.map(side => side.className)")
    assert marks == ["misformatted", "misformatted", "right", "wrong", "wrong", "right", "right"]
    page.reload()
    page.click("#back")
    expect_shown(page, "1 to 1 of 1", search="0476")


def test_the_place_in_the_list_is_kept_across_arms_and_epochs(page):
    page.goto(page.url + "#outcome=wrong&epoch=0&page=36")
    expect(page.locator("article").first).to_contain_text("gsm8k-test-0825")
    for change, count in (({"epoch": "2"}, "81 to 90 of 581"), ({"arm": "grpo"}, "321 to 330 of 819")):
        choose(page, **change)
        expect_shown(page, count)
        expect(page.locator("#answers")).to_contain_text("gsm8k-test-0825")


def test_fixed_and_broken_name_their_score_and_agree_with_the_table_of_runs(page):
    choose(page, outcome="fixed")
    expect(page.locator("#meaning")).to_contain_text("by the strict score. 64 of these 264 already had the right")
    for score, outcome, count in (
        ("strict", "fixed", 264),
        ("strict", "broken", 1),
        ("lenient", "fixed", 202),
        ("lenient", "broken", 1),
    ):
        choose(page, outcome=outcome, score=score)
        expect_shown(page, f"1 to {min(10, count)} of {count}")
        expect(page.locator("#meaning")).to_contain_text(f"by the {score} score")
        expect(page.locator(f'td[data-label="{outcome.capitalize()}, {score}"]').first).to_have_text(str(count))
    page.click("#section-every-run")
    page.locator('td[data-label="Fixed, strict"] a').nth(4).click()
    expect_shown(page, "1 to 3 of 3", arm="grpo", seed="7", outcome="fixed", score="strict")
    expect(page.locator("#arm")).to_be_in_viewport()


def test_the_choice_survives_back_a_reload_and_a_shared_link(page):
    chosen = {"arm": "grpo", "seed": "3", "outcome": "fixed", "score": "lenient"}
    choose(page, **chosen)
    expect_shown(page, "1 to 10 of 25")
    page.click("#next")
    link = page.url

    def expect_the_same_choice():
        expect_shown(page, "11 to 20 of 25", **chosen)
        assert "outcome=fixed" in page.url

    page.goto("about:blank")
    page.go_back()
    expect_the_same_choice()

    page.click("nav a")
    page.reload()
    expect_the_same_choice()

    page.goto("about:blank")
    page.goto(link)
    expect_the_same_choice()
    expect(page.locator("#arm")).to_be_in_viewport()
    choose(page, arm="kl_ppo")
    expect_shown(page, "1 to 10 of 202")
    page.go_back()
    expect_shown(page, "11 to 20 of 25", **chosen)


def test_a_link_to_what_is_not_there_says_so(page):
    page.goto(page.url + "#arm=gone&seed=2&epoch=99&outcome=constructor&score=x&page=999&sede=1&problem=none")
    expect_shown(page, "1311 to 1319 of 1319", arm="kl_ppo", seed="2", epoch="2", outcome="all", score="strict")
    assert re.findall("'(.*?)'", page.inner_text("#notice")) == ["sede", "gone", "99", "constructor", "x", "none"]


def test_a_stopped_run_does_not_hold_later_ones_at_its_epoch(page):
    choose(page, outcome="fixed", arm="grpo", seed="7")
    expect_shown(page, "1 to 3 of 3", epoch="1")
    expect(page.locator("#state")).to_contain_text("stopped")
    expect(page.locator("#seed option")).to_have_text(["3", "7 (stopped after epoch 1)"])
    choose(page, seed="3")
    expect_shown(page, "1 to 10 of 25", epoch="2")
    expect(page.locator("#state")).to_be_hidden()


def test_paging_works_below_the_list_stops_at_the_ends_and_keeps_the_focus(page):
    choose(page, arm="grpo", outcome="fixed")
    expect_shown(page, "1 to 10 of 25")
    page.click("#below .next")
    expect_shown(page, "11 to 20 of 25")
    expect(page.locator("article").first).to_be_in_viewport()
    for button, count, number in (("#previous", "1 to 10", 1), ("#next", "21 to 25", 3)):
        page.focus(button)
        for _ in range(4):
            page.keyboard.press("Enter")
        expect_shown(page, f"{count} of 25")
        expect(page.locator(button)).to_be_focused()
        assert page.url.endswith(f"page={number}")


def tabs_to(page, selector):
    for count in range(20):
        if page.locator(selector).evaluate("element => element === document.activeElement"):
            return count
        page.keyboard.press("Tab")
    return None


def settle(page):
    expect(page.locator("#answers")).to_have_attribute("aria-busy", "false")
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def test_a_link_takes_the_focus_with_it(page):
    page.get_by_role("link", name="Every run").press("Enter")
    expect(page.locator("summary", has_text="Every run")).to_be_focused()
    page.keyboard.press("Tab")
    expect(page.locator("a.list").first).to_be_focused()
    page.keyboard.press("Enter")
    expect_shown(page, "1 to 10 of 264")
    expect(page.locator("#browser")).to_be_focused()
    assert tabs_to(page, "#next") == 8


@pytest.mark.parametrize("away_and_back", ["reload", "a link and Back", "another page and Back"])
def test_the_readers_place_and_open_section_are_kept(page, away_and_back):
    page.click("#section-every-run")
    count = page.locator("a.list").nth(8)
    count.scroll_into_view_if_needed()
    place = page.evaluate("scrollY")
    assert place > 1000
    if away_and_back == "reload":
        page.reload()
    elif away_and_back == "a link and Back":
        count.click()
        expect(page.locator("#arm")).to_be_in_viewport()
        page.go_back()
        expect(count).to_be_focused()
    else:
        page.goto("about:blank")
        page.go_back()
    expect(count).to_be_in_viewport()
    settle(page)
    assert page.evaluate("scrollY") == pytest.approx(place, abs=2)


def test_a_reload_in_the_list_of_answers_stays_there(page):
    page.get_by_role("link", name="Provenance").click()
    choose(page, outcome="fixed")
    expect_shown(page, "1 to 10 of 264")
    page.locator("article").nth(6).scroll_into_view_if_needed()
    page.reload()
    expect(page.locator("article").nth(6)).to_be_in_viewport()
    expect(page.locator(".command")).to_be_visible()


def test_a_search_says_when_the_outcome_hides_its_match(page):
    choose(page, outcome="fixed")
    page.fill("#search", "test-0001")
    expect_shown(page, "0")
    expect(page.locator("#hidden-matches")).to_contain_text("'fixed by training' hides 1 problem that the search finds")
    page.click("#all-outcomes")
    expect_shown(page, "1 to 1 of 1", outcome="all", search="test-0001")
    expect(page.locator("#hidden-matches")).to_be_hidden()


def test_side_by_side_has_only_the_controls_that_apply(page):
    def controls():
        return page.locator("#answer-browser :is(select, input, button):visible").evaluate_all(
            "all => all.map(one => one.id)"
        )

    page.locator("a.problem").first.click()
    expect(page.locator("#back")).to_be_focused()
    assert controls() == ["seed", "back"]
    page.click("#back")
    expect(page.locator("#outcome")).to_be_visible()
    assert controls()[:8] == ["arm", "seed", "epoch", "outcome", "score", "search", "previous", "next"]


@pytest.fixture
def opened_report(chromium):
    page = chromium.new_page(viewport={"width": 1280, "height": 800})
    errors = []
    page.on("pageerror", lambda error: errors.append(error))

    def open_report(folder, address=""):
        page.goto((folder / "report.html").as_uri() + address)
        settle(page)
        return page

    yield open_report
    assert errors == []
    page.close()


def test_a_collapse_says_when_it_happened(tmp_path, opened_report):
    write_record(tmp_path, strict=(2, 8, 1, 3), dev=(2, 8, 1, 3))
    write_reports(tmp_path / "mini")
    page = opened_report(tmp_path / "mini")
    expect(page.locator("#state")).to_contain_text("collapsed at epoch 2")
    page.locator("a.problem").first.click()
    expect(page.locator("#answers h3")).to_have_text("kl_ppo, seed 1 (collapsed at epoch 2)")


def test_a_report_that_has_questions_and_drops_epochs_says_what_it_lacks(tmp_path, opened_report, monkeypatch):
    write_record(tmp_path, strict=(2, 4, 5, 6, 8))
    chunks = build_browser(analyse(tmp_path / "mini"), {}).chunks
    budget = sum(len(chunk.compressed) for chunk in chunks[:3])
    monkeypatch.setattr("klrepro.results.report.render.build_browser", partial(build_browser, budget=budget))
    write_reports(tmp_path / "mini", {problem.id: problem.question for problem in generate_splits()["test"]})
    page = opened_report(tmp_path / "mini", "#epoch=3")
    expect(page.locator("#omissions")).to_contain_text("3 of the 5 test evaluations")
    expect(page.locator("#epoch option")).to_have_text(["0", "1", "4"])
    expect(page.locator("#notice")).to_contain_text("There is no epoch '3' here, so this shows 4.")
    first = min(generate_splits()["test"][:10], key=lambda problem: problem.id)
    page.fill("#search", first.question)
    page.locator("a.problem").first.click()
    expect(page.locator("#answers")).to_contain_text(first.question)
    expect(page.locator("#answers")).to_contain_text("Epochs left out to keep this file small: 2.")
    assert verify_study(tmp_path / "mini").faults == []


def test_a_label_that_the_newest_scorer_reads_otherwise_is_marked(tmp_path, opened_report):
    def in_a_thought(gold):
        return f"<think>#### {gold}", "length"

    write_record(tmp_path, strict=(2, [in_a_thought] + [right] * 9), scorer_version=3)
    write_reports(tmp_path / "mini")
    page = opened_report(tmp_path / "mini")
    page.get_by_role("link", name="By the newest scorer").click()
    page.locator('td[data-label="Read otherwise"] a').click()
    expect_shown(page, "1 to 1 of 1", outcome="rescored")
    expect(page.locator(".sides > div").last).to_contain_text(
        "Epoch 1: right, truncatedThe newest scorer reads it as wrong."
    )
    assert page.locator(".sides em").count() == 1


def test_the_first_screen_has_the_question_the_finding_and_the_table(tmp_path, opened_report):
    for arm in ("kl_ppo", "no_kl", "grpo"):
        write_record(tmp_path, arm=arm)
    (tmp_path / "mini/finding.txt").write_text("It learns <b>the format</b>. " * 15)
    write_reports(tmp_path / "mini")
    page = opened_report(tmp_path / "mini")
    for part in ("h1", ".what-ran", ".finding", "body > .table"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)
    expect(page.locator("body > figure")).to_be_in_viewport()
    expect(page.locator(".finding")).to_contain_text("The author's finding: It learns <b>the format</b>.")


def test_hostile_output_is_shown_as_text(page):
    first = page.locator("article").first
    assert first.locator("pre").all_text_contents()[1] == HOSTILE
    expect(first).to_contain_text("<b>A question?</b>")
    assert page.evaluate("window.hacked") is None
    assert page.locator("#answers img").count() == 0


def test_a_phone_opens_on_the_verdict_and_the_contents_lead_everywhere(page):
    expect(page.locator(".verdicts")).to_contain_text("in 20 epochs' is REPRODUCED.")
    assert page.locator(".verdicts").bounding_box()["y"] < 250
    targets = page.locator("nav a").evaluate_all("links => links.map(link => link.hash.slice(1))")
    assert targets == page.locator("h2").evaluate_all("headings => headings.map(heading => heading.id)")
    assert page.locator("body > .table").bounding_box()["y"] < 700
    assert page.evaluate("document.documentElement.scrollHeight") < 12_000
    page.get_by_role("link", name="Provenance").click()
    expect(page.locator(".command")).to_be_in_viewport()
    page.locator("nav a").last.click()
    expect(page.locator("#arm")).to_be_in_viewport()


def test_nothing_is_cut_off_at_any_width(page):
    too_wide = "all => all.filter(each => each.scrollWidth > each.clientWidth).map(each => each.innerText.slice(0, 60))"
    page.evaluate("dispatchEvent(new Event('beforeprint'))")  # which unfolds every section
    for width, media in ((1280, "screen"), (768, "screen"), (680, "print"), (390, "screen"), (320, "screen")):
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 700})
        assert page.locator("html, .table").evaluate_all(too_wide) == [], f"at {width} pixels"
    cell = page.locator('td[data-label="Format part"]').first
    assert cell.evaluate("cell => getComputedStyle(cell, '::before').content") == '"Format part"'
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth && image.width)")
    assert len(widths) >= 10
    assert min(widths) > 280


def test_what_does_not_fit_is_left_out_last_and_said(folder):
    study = analyse(folder)
    whole = build_browser(study, {"gsm8k-test-0001": "?", "elsewhere": "?"})
    cut = build_browser(study, {}, budget=sum(len(chunk.compressed) for chunk in whole.chunks) - 1)
    assert [chunk.epoch for chunk in cut.chunks] == [0, 2, 0] + [0, 2] * 3 + [0, 1] + [1] * 3
    assert "14 of the 15" in cut.omissions
    assert "questions" in cut.omissions
    assert "questions" not in whole.omissions
    assert list(decompress(whole.questions)) == ["gsm8k-test-0001"]
