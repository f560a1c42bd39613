"""`klrepro verify` passes an untouched study, and names every change with its place."""

import dataclasses
import gzip
import json
import re
import shutil
import subprocess
import sys
from itertools import product

import pytest
from jinja2 import FileSystemLoader

from klrepro.record.answers import Answer
from klrepro.record.evaluations import Note, StoredEvaluation
from klrepro.record.golds import GOLDS_FILE, describe_golds
from klrepro.record.manifest import GraderNote
from klrepro.record.store import RunRecord
from klrepro.record.study_folder import find_records
from klrepro.results.analysis.study import analyse
from klrepro.results.claims.published_runs import PUBLISHED_RUNS_FILE
from klrepro.results.report.browser import compress, decompress
from klrepro.results.report.phrases import WORDING
from klrepro.results.report.render import write_reports
from klrepro.results.report.seal import read_page
from klrepro.results.verify.study import FAILURE, LIMITS, verify_study
from klrepro.tasks.graders import GRADERS
from klrepro.tasks.graders.base import Grade, Sample
from klrepro.tasks.prepare import load_splits
from klrepro.util.errors import InputError
from klrepro.util.paths import PACKAGE
from records import SMALL, expect_run, planned_run, write_record
from workspace import ROOT

RUN = "kl_ppo/seed-1"
ANSWERS = f"{RUN}/answers/test-1.jsonl.gz"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    results = tmp_path_factory.mktemp("results")
    record = write_record(results)
    write_record(results, arm="grpo", strict=(2, 8))
    note = Note(of=record.read_manifest().run_id, epoch=1, shots=0, engine="transformers")
    StoredEvaluation(results / "mini", "kl_ppo-seed-1").write(note, record.read_answers("test", 1))
    write_reports(results / "mini")
    return results / "mini"


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "results/mini")


def edit_rows(name, change):
    def edit(folder):
        rows = [json.loads(line) for line in gzip.decompress((folder / name).read_bytes()).splitlines()]
        change(rows)
        (folder / name).write_bytes(gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode()))

    return edit


def edit_json(name, change):
    def edit(folder):
        value = json.loads((folder / name).read_text())
        change(value)
        (folder / name).write_text(json.dumps(value))

    return edit


def replace(name, old, new):
    return lambda folder: (folder / name).write_text((folder / name).read_text().replace(old, new, 1))


def renew_checksums(record):
    record.write_manifest(record.read_manifest().model_copy(update={"files": record.checksums()}))


def forge(change):
    """Changes answers as somebody would who knows of the checks and the checksums."""

    def edit(folder):
        record = RunRecord(folder / RUN)
        record.write_answers("test", 1, change(record.read_answers("test", 1)))
        renew_checksums(record)

    return edit


def edit_the_pages_answers(folder):
    page = (folder / "report.html").read_text()
    packed = re.search(r'data-epoch="1">([^<]*)<', page)[1]
    rows = decompress(packed)
    rows[4][2] = "something else"
    (folder / "report.html").write_text(page.replace(packed, compress(rows)))


def test_an_untouched_study_verifies_without_torch_and_without_a_write(folder, workspace):
    program = (
        "import atexit, sys; heavy = {'torch', 'verl', 'ray', 'transformers', 'snakemake'};"
        "atexit.register(lambda: print(*heavy & set(sys.modules), end='', file=sys.stderr));"
        "from klrepro.cli import main; main()"
    )
    before = workspace.modification_times()
    command = [sys.executable, "-c", program, "verify", folder.parent]
    done = subprocess.run(command, env=workspace.environment, capture_output=True, text=True)
    assert done.returncode == 0
    assert done.stderr == ""
    assert workspace.contacts() == []
    assert "80 answers of 2 runs" in done.stdout
    assert LIMITS in done.stdout
    assert workspace.modification_times() == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            edit_rows(ANSWERS, lambda rows: rows[8].update(output="#### 0")),
            "test-1.jsonl.gz, line 9 (generated-test-0008): the answer was",
        ),
        (
            edit_rows(ANSWERS, lambda rows: rows[2].update(gold="99")),
            "line 3 (generated-test-0002): the gold was changed",
        ),
        (edit_rows(ANSWERS, lambda rows: rows.pop(4)), "the problem generated-test-0004 is missing"),
        (
            edit_rows(ANSWERS, lambda rows: rows.append(rows[0])),
            "line 11 (generated-test-0000): the problem is doubled",
        ),
        (edit_rows(ANSWERS, lambda rows: rows[0].update(id="other")), "line 1 (other): this is not one of"),
        (edit_rows(ANSWERS, lambda rows: rows[5].update(output=None)), "line 6 is damaged: its output"),
        (
            edit_rows("evaluations/kl_ppo-seed-1.jsonl.gz", lambda rows: rows[0].update(output="")),
            "seed-1.jsonl.gz, line 1",
        ),
        (forge(lambda answers: [Answer(a.id, a.gold, f"#### {a.gold}", "stop") for a in answers]), "logged 60.00%"),
        (forge(lambda answers: [Answer(a.id, "5", a.output, "stop") for a in answers]), "the gold was changed"),
        (lambda folder: (folder / ANSWERS).write_bytes(b"\x1f\x8b"), "test-1.jsonl.gz is damaged"),
        (lambda folder: (folder / ANSWERS).unlink(), "test-1.jsonl.gz is missing"),
        (lambda folder: shutil.rmtree(folder / "grpo"), "so the run grpo, seed 1 is"),
        (lambda folder: shutil.copytree(folder / RUN, folder / "kl_ppo/seed-2"), "in another run's folder"),
        (edit_json("summary.json", lambda s: s.update(scorer_version=0)), "scorer_version is 0, which no klrepro"),
        (edit_json("summary.json", lambda s: s.update(report_version=0)), "report_version is 0, which no klrepro"),
        (edit_json("summary.json", lambda s: s.update(report_version=99)), "If a later one wrote it, upgrade"),
        (edit_json("summary.json", lambda s: s.update(report_version=True)), "report_version is True"),
        (
            edit_json("summary.json", lambda s: s.update(report_version=1)),
            "mean_reward is None, and the records give no",
        ),
        (edit_json("summary.json", lambda s: s.pop("scorer_version")), "scorer_version is None"),
        (replace(f"{RUN}/metrics.jsonl", "0.001", "0.002"), "metrics.jsonl does not match its checksum"),
        (replace(f"{RUN}/events.jsonl", '"epoch"', '"x"'), "events.jsonl, line 1 is damaged: epoch"),
        (replace(f"{RUN}/manifest.json", '"complete"', '"unfinished"'), "the status unfinished is not"),
        (
            edit_json(f"{RUN}/manifest.json", lambda m: m["config"]["recipe"].update(epochs=1)),
            "does not match config_hash",
        ),
        (
            edit_json(f"{RUN}/manifest.json", lambda m: m["model"].update(name="Qwen/Qwen2.5-7B")),
            "differs from its config",
        ),
        (
            edit_json(f"{RUN}/manifest.json", lambda m: m.update(protocol_hash="0")),
            "the protocol has changed since this run",
        ),
        (
            edit_json("summary.json", lambda s: s["runs"][1]["epochs"][1].update(strict=0.9)),
            "runs[grpo seed 1].epochs[1].strict is 0.9",
        ),
        (edit_json("summary.json", lambda s: s["runs"][0]["epochs"][0].update(lenient=1)), "epochs[0].lenient is 1"),
        (
            edit_json("summary.json", lambda s: s["claims"][0].update(verdict="reproduced")),
            "claims[accuracy].verdict is 'reproduced'",
        ),
        (edit_json("summary.json", lambda s: s["runs"].pop(0)), "runs[kl_ppo seed 1] is None"),
        (edit_json("summary.json", lambda s: s.update(runs=7)), "is damaged"),
        (lambda folder: (folder / "summary.json").write_text("{"), "summary.json is damaged"),
        (replace("report.md", "80.0% (49", "90.0% (49"), "report.md, line "),
        (replace("report.html", ">not tested<", ">reproduced<"), "report.html, line "),
        (replace("tables/main.csv", "0.800000", "0.900000"), "main.csv, line 3"),
        (replace("tables/main.tex", "80.0", "90.0"), "main.tex, line 11"),
        (replace("report.html", "https://blog.", "https://other."), "report.html: its text has changed"),
        (replace("report.html", "in float32", "in bfloat16"), "report.html: its text has changed"),
        (edit_json("summary.json", lambda s: s["claims"][0].update(reason="It holds.")), "a reason or a note"),
        (edit_json("summary.json", lambda s: s.pop("report")), "summary.json, report"),
        (edit_the_pages_answers, "epoch 1: they differ from the records, first in generated-test-0004"),
    ],
)
def test_a_change_is_named_with_its_place(folder, damage, message):
    damage(folder)
    assert message in "\n".join(verify_study(folder).faults)


@pytest.mark.parametrize(("versions", "lenient"), [((1, 1), 0), ((1, 2), 0), ((2, 2), 1)])
def test_a_study_keeps_the_scorer_that_it_began_with(tmp_path, versions, lenient):
    """Only the second scorer sees that these answers run on."""
    outputs = [lambda gold: (f"#### {gold}\nWhat is 500 + 400?\n#### 900", "stop")] * 10
    for seed, version in enumerate(versions, 1):
        write_record(tmp_path, seed=seed, strict=(outputs, outputs), scorer_version=version)
    folder = tmp_path / "mini"
    write_reports(folder, {})
    summary = json.loads((folder / "summary.json").read_text())
    assert [run["epochs"][1]["lenient"] for run in summary["runs"]] == [lenient] * 2
    assert summary["scorer_version"] == versions[0]
    assert verify_study(folder).faults == []


def test_an_older_scorer_excuses_no_change(folder):
    edit_json("summary.json", lambda summary: summary.update(scorer_version=1))(folder)
    edit_json("summary.json", lambda summary: summary["runs"][0]["epochs"][1].update(lenient=0.9))(folder)
    assert len(verify_study(folder).faults) == 2
    edit_json(f"{RUN}/manifest.json", lambda manifest: manifest.update(scorer_version=99))(folder)
    assert "scorer_version is 99" in "\n".join(verify_study(folder).faults)


def copy_run(to, *changes):
    def edit(folder):
        shutil.copytree(folder / RUN, folder / to)
        for change in changes:
            edit_json(f"{to}/manifest.json", change)(folder)

    return edit


def reseed(manifest):
    config = planned_run("mini", "kl_ppo", SMALL, 2).config
    manifest.update(seed=2, config=config.root, config_hash=config.digest)


@pytest.mark.parametrize(
    ("copy", "message"),
    [
        (copy_run("kl_ppo/seed-1 copy"), "in another run's folder"),
        (copy_run("kl_ppo copy/seed-1"), "in another run's folder"),
        (copy_run("kl_ppo/seed-2", lambda m: m.update(seed=2)), "has the same run_id"),
        (copy_run("no_kl/seed-1", lambda m: m.update(arm="no_kl")), "has the same run_id"),
        (copy_run("kl_ppo/seed-2", reseed), "has the same run_id"),
        (copy_run("kl_ppo/seed-2", reseed, lambda m: m.update(run_id="new")), "has the same files"),
    ],
)
def test_a_copy_is_no_further_run_wherever_runs_are_read(folder, copy, message):
    edit_json(f"{RUN}/manifest.json", lambda manifest: manifest.update(seconds=60))(folder)
    copy(folder)
    assert message in "\n".join(verify_study(folder).faults)
    for read in (write_reports, find_records):
        with pytest.raises(InputError, match=message):
            read(folder)


def test_a_copy_with_an_id_of_its_own_is_known_by_the_seed_in_its_config(folder):
    copy_run("kl_ppo/seed-2", lambda manifest: manifest.update(seed=2, run_id="new"))(folder)
    message = "seed-2/manifest.json: it says seed 2, and its config has seed 1"
    assert message in "\n".join(verify_study(folder).faults)
    with pytest.raises(InputError, match=message):
        write_reports(folder)


def edit_config(change):
    return edit_json(f"{RUN}/manifest.json", lambda manifest: change(manifest["config"]))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (edit_config(lambda config: config["recipe"].update(epochs="many")), "epochs"),
        (edit_config(lambda config: config["recipe"].pop("kl")), "kl"),
        (edit_config(lambda config: config["recipe"].update(data=7)), "data"),
        (edit_config(lambda config: config.pop("recipe")), "no recipe"),
        (edit_config(lambda config: config["verl"].pop("algorithm")), ""),
        (edit_config(lambda config: config["verl"]["data"].update(seed=[1])), ""),
        (replace(f"{RUN}/events.jsonl", '"epoch": 0', '"epoch": "first"'), "line 1 is damaged: epoch"),
        (replace(f"{RUN}/events.jsonl", '"phase": "', '"phase": "no '), "line 2 is damaged: phase"),
        (replace(f"{RUN}/events.jsonl", '"evaluation"', '"unknown"'), "each epoch's evaluation"),
    ],
)
def test_a_damaged_recipe_or_event_is_named_with_its_run_even_under_fitting_checksums(folder, damage, cause):
    damage(folder)
    renew_checksums(RunRecord(folder / RUN))
    names_it = f"{RUN}.*{cause}"
    assert re.search(names_it, "\n".join(verify_study(folder).faults))
    with pytest.raises(InputError, match=names_it):
        analyse(folder)


def test_a_run_cannot_be_moved_under_a_milder_protocol(tmp_path):
    record = write_record(tmp_path, events=[(0, "start", {"protocol_hash": "another"})])
    with pytest.raises(InputError, match="and the run started with another"):
        write_reports(record.folder.parents[1])


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_failed_check_does_not_say_what_a_passed_one_shows(folder, workspace, flags):
    (folder / "report.md").unlink()
    done = workspace.klrepro("verify", folder, *flags)
    assert done.returncode == 1
    assert FAILURE in done.stdout
    assert LIMITS not in done.stdout


@pytest.mark.slow
def test_snakemake_verifies_a_study_that_this_machine_could_not_run(folder, workspace):
    folder = folder.rename(folder.with_name("paper"))
    assert workspace.reproduce("study=paper", target="verify").exit_code == 0
    replace("summary.json", "not tested", "reproduced")(folder)
    failed = workspace.reproduce(target="verify")
    assert failed.exit_code == 1
    assert "claims[accuracy].verdict" in failed.output
    assert "Traceback" not in failed.output


def test_a_folder_without_a_study_is_bad_input(workspace):
    done = workspace.klrepro("verify", ".")
    assert done.returncode == 2
    assert "holds no study" in done.stderr


@pytest.mark.parametrize("dataset", ["generated", "gsm8k"])
def test_the_packaged_digests_are_the_datas(request, dataset):
    splits = load_splits(dataset, request.getfixturevalue("gsm8k_folder") if dataset == "gsm8k" else None)
    assert json.loads(GOLDS_FILE.read_text())[dataset] == describe_golds(splits)


def test_rewording_and_more_published_runs_leave_stored_results_verified(folder, monkeypatch, tmp_path):
    wording = shutil.copytree(PACKAGE / "results/report/wording", tmp_path / "wording")
    for template in wording.iterdir():
        template.write_text(template.read_text().replace("Accuracy", "Scores").replace("test accuracy", "score"))
    monkeypatch.setattr(WORDING, "loader", FileSystemLoader(wording))
    (tmp_path / "published.yaml").write_text(
        PUBLISHED_RUNS_FILE.read_text() + "  - {model: m, what: w, score: 0.5, url: u}\n"
    )
    monkeypatch.setattr("klrepro.results.claims.published_runs.PUBLISHED_RUNS_FILE", tmp_path / "published.yaml")
    assert verify_study(folder).faults == []
    assert "## Scores" not in (folder / "report.md").read_text()
    write_reports(folder)
    assert "## Scores" in (folder / "report.md").read_text()


def test_a_table_is_recomputed_even_if_its_checksum_was_forged(folder):
    replace("report.md", "80.0% (49", "90.0% (49")(folder)
    forged = read_page("report.md", (folder / "report.md").read_text()).checksum
    edit_json("summary.json", lambda summary: summary["report"]["checksums"].update({"report.md": forged}))(folder)
    (fault,) = verify_study(folder).faults
    assert "where the records give '80.0% (49" in fault


def test_the_files_that_macos_adds_are_passed_over(folder):
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        path.with_name(f"._{path.name}").write_bytes(b"\x00\x05\x16\x07")
    assert verify_study(folder).faults == []


def test_reports_are_compared_by_what_they_say(folder):
    resaved = {
        "report.html": lambda text: text.replace("<td", "\n  <td").replace("#1a1a1a", "navy"),
        "report.md": lambda text: text.replace(" | ", "  |  ").replace("\n\n", "\n\n\n"),
        "tables/main.csv": lambda text: "\ufeff" + text.replace("grpo", '"grpo"').replace("\n", "\r\n"),
    }
    for name, resave in resaved.items():
        (folder / name).write_bytes(resave((folder / name).read_text()).encode())
    assert verify_study(folder).faults == []
    (folder / "report.html").write_text((folder / "report.html").read_text() + "<p>The claim holds.</p>")
    (fault,) = verify_study(folder).faults
    assert "its text has changed" in fault


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("report.md", "| 1 of 1 | 0.0% |", "| 1 of 1 | 9.0% |"),
        ("report.md", "| kl_ppo | 100% | 0 |", "| kl_ppo | 10% | 0 |"),
        ("report.html", ">1: +0.0<", ">1: +9.0<"),
        ("tables/main.tex", "10.7", "11.7"),
    ],
)
def test_an_edited_figure_of_the_first_report_version_is_caught(tmp_path, name, old, new):
    folder = shutil.copytree(ROOT / "tests/fixtures/released/pilot", tmp_path / "pilot")
    replace(name, old, new)(folder)
    (fault,) = verify_study(folder).faults
    assert f"{name}, line" in fault


def write_text_record(results):
    return write_record(results, settings=f"{SMALL} data.grader=text", grader=GraderNote(name="text", version=2))


def honest_grade(answer):
    return GRADERS["text"].grade(Sample(answer.output, answer.gold))


def store_grades(record, grade_of):
    """Gives every answer a grade, writes the reports, and returns the study's folder."""
    for split, epoch in product(("dev", "test"), (0, 1)):
        answers = [dataclasses.replace(answer, grade=grade_of(answer)) for answer in record.read_answers(split, epoch)]
        record.write_answers(split, epoch, answers)
    renew_checksums(record)
    folder = record.folder.parents[1]
    write_reports(folder)
    return folder


def test_a_time_out_then_or_now_is_counted_and_is_no_fault(tmp_path, monkeypatch):
    gave_up = Grade(strict=False, lenient=False, in_format=True, timed_out=True)

    def giving_up_on_the_last(answer):
        return gave_up if answer.id.endswith("9") else honest_grade(answer)

    folder = store_grades(write_text_record(tmp_path), giving_up_on_the_last)
    assert "count as wrong: 4." in (folder / "report.md").read_text()
    verification = verify_study(folder)
    assert verification.faults == []
    assert re.search("ran out of time.*: 4.", verification.notes[0])

    monkeypatch.setattr(GRADERS["text"], "grade", lambda sample: gave_up)
    assert verify_study(folder).faults == []


def test_honest_grades_verify(tmp_path):
    assert verify_study(store_grades(write_text_record(tmp_path), honest_grade)).faults == []


@pytest.mark.parametrize(
    ("write", "grade_of", "message"),
    [
        (write_text_record, lambda answer: dataclasses.replace(honest_grade(answer), lenient=True), "and text gives"),
        (write_text_record, lambda answer: None, "lacks its grade"),
        (write_record, honest_grade, "never stores"),
    ],
)
def test_a_grade_that_is_wrong_missing_or_out_of_place_is_a_fault(tmp_path, write, grade_of, message):
    folder = store_grades(write(tmp_path), grade_of)
    assert message in "\n".join(verify_study(folder).faults)


def test_unfinished_runs_are_told_from_those_that_have_not_started(folder):
    write_record(folder.parent, seed=2, status="unfinished")
    expect_run(folder, "grpo", 2)
    expect_run(folder, "grpo", 3)
    write_reports(folder)
    verification = verify_study(folder)
    assert verification.faults == []
    unfinished, not_started = verification.notes
    assert re.fullmatch("Unfinished.*: 1.", unfinished)
    assert re.fullmatch(".*not started: 2.", not_started)
