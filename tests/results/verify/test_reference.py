"""Every committed study. Those that are not in an archive are also records of format 1, which must keep opening."""

import gzip
import json
import re

import pytest

from klrepro.record.archive import ArchiveElsewhereError, opened
from klrepro.record.study_folder import find_records
from klrepro.results.report.browser import decompress
from klrepro.results.verify.study import verify_study
from klrepro.spec.load import RECIPES
from klrepro.tasks.prepare import load_splits
from klrepro.util.files import read_json
from klrepro.util.paths import REFERENCE_RESULTS, study_folder
from workspace import ROOT

STUDIES = sorted(path for path in REFERENCE_RESULTS.iterdir() if path.is_dir())
ON_GSM8K = [study for study in STUDIES if read_json(study / "summary.json")["dataset"] == "gsm8k"]
OF_THE_TINY_MODEL = [study for study in STUDIES if read_json(study / "summary.json")["dataset"] == "generated"]
VERLS_OWN_PATHS = {"/tmp/ray/session_latest/metrics/prometheus/prometheus.yml", "~/.verl/rollout_dump"}  # from its YAML
each_study = pytest.mark.parametrize("study", STUDIES, ids=lambda path: path.name)


@pytest.fixture
def records(study):
    try:
        with opened(study) as folder:
            yield folder
    except ArchiveElsewhereError as error:
        pytest.skip(str(error))


def scores_in(text):
    """Gives each percentage, and each difference in points, with its interval if it has one and also without."""
    scores = re.findall(r"(\d+\.\d%|[-+]\d+\.\d\b)( \([-+\d.]+ to [-+\d.]+\))?", text)
    return {score + interval for score, interval in scores} | {score for score, _ in scores}


def tables_of(study):
    return "\n".join(line for line in (study / "report.md").read_text().splitlines() if line.startswith("|"))


def texts_in(value):
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return [value] if isinstance(value, str) else []
    texts = []
    for key, inner in value.items():
        texts += [str(key), *texts_in(inner)]
    return texts


def texts_of(path):
    """Gives all of a file's text, decompressed and with JSON's escapes undone."""
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    text = content.decode(errors="replace")
    if ".jsonl" in path.suffixes:
        return texts_in([json.loads(line) for line in text.splitlines()])
    if path.suffix == ".json":
        return texts_in(json.loads(text))
    return [text, *texts_in([decompress(packed) for packed in re.findall(r"(?<=[>\"])H4sI[\w+/=]+", text)])]


@each_study
def test_it_verifies_whole_with_this_version(study, records):
    verification = verify_study(study)
    waiting = read_json(study / "summary.json")["not_started"]  # a long study is committed run by run
    notes = [f"Planned runs that have not started: {len(waiting)}."] if waiting else []
    assert verification.faults == []
    assert verification.notes == notes  # after a new REPORT_VERSION, see docs/development.md
    assert verification.runs == len(find_records(records))
    assert verification.runs > 0


@each_study
def test_it_ran_from_a_clean_commit_under_its_own_name(study, records):
    for record in find_records(records):
        manifest = record.read_manifest()
        assert re.fullmatch(r"[0-9a-f]{40}", manifest.commit)
        assert study.name == study_folder(manifest.study, manifest.base).name


@pytest.mark.parametrize("study", OF_THE_TINY_MODEL, ids=lambda path: path.name)
def test_the_tiny_models_runs_are_portable_and_start_from_todays_model(records):
    todays = read_json(ROOT / "tests/fixtures/portable.json")["kl_ppo"]["starting_model"]
    for record in find_records(records):
        manifest = record.read_manifest()
        assert manifest.recipe.arithmetic == "portable"
        assert manifest.model.revision == todays


@each_study
def test_its_records_name_no_path(records):
    for path in [*records.rglob("*.json"), *records.rglob("*.jsonl")]:
        texts = set(texts_of(path)) - VERLS_OWN_PATHS
        assert {text for text in texts if re.search(r"(^|[\s=])~?/[\w.]+/", text)} == set(), path


@pytest.mark.parametrize("study", ON_GSM8K, ids=lambda path: path.name)
def test_it_holds_no_question_of_gsm8k(records, gsm8k_folder):
    questions = [problem.question for split in load_splits("gsm8k", gsm8k_folder).values() for problem in split]
    files = [path for path in records.rglob("*.*") if path.is_file()]
    text = "\n".join("\n".join(texts_of(path)) for path in files)
    assert [question for question in questions if question in text] == []


@pytest.mark.quick
def test_all_of_them_fit_in_35_mb():
    assert sum(path.stat().st_size for path in REFERENCE_RESULTS.rglob("*") if path.is_file()) <= 35_000_000


@pytest.mark.quick
def test_the_manual_says_of_each_study_whether_it_has_results():
    rows = dict(re.findall(r"^\| `(\w+)` \|(.*)", (ROOT / "docs/running.md").read_text(), re.MULTILINE))
    assert set(rows) == {path.stem for path in RECIPES.glob("studies/*.yaml")}
    for name, row in rows.items():
        has_results = REFERENCE_RESULTS / name in STUDIES
        says_it_has_none = "**Not run" in row or "No reference result" in row
        links_to_a_report = f"(../results/reference/{name}/report.md)" in row
        assert links_to_a_report == has_results, name
        assert says_it_has_none != has_results, name


@pytest.mark.quick
@each_study
def test_its_finding_is_current_and_every_score_in_it_is_in_its_tables(study):
    finding = read_json(study / "summary.json")["finding"]
    assert not finding["is_outdated"]
    assert scores_in(finding["text"]) - scores_in(tables_of(study)) == set()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("page", "heading", "studies"),
    [
        ("README.md", "What a real model learns", ["skill", "smol"]),
        ("docs/results.md", "`skill`", ["skill"]),
        ("docs/results.md", "The post's two questions", ["estimators-skill"]),
        ("docs/results.md", "`smol`", ["smol"]),
    ],
)
def test_the_manuals_scores_are_those_of_the_reports(page, heading, studies):
    section = (ROOT / page).read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    before_the_caveats = section.partition("\n- ")[0]
    quoted = scores_in(before_the_caveats)
    assert len(quoted) > 3
    assert quoted - scores_in("".join(tables_of(REFERENCE_RESULTS / name) for name in studies)) == set()
