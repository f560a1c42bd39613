"""A grid, from its file to the choice on dev."""

import csv
import json
import re
import shutil
from unittest import mock

import pytest

import klrepro
from klrepro.record.store import RunRecord
from klrepro.record.study_folder import show_test
from klrepro.results.report.render import headline, write_reports
from klrepro.results.verify.study import verify_study
from klrepro.run.plan.runs import make_plan
from klrepro.tools.share.live import send_news
from klrepro.tools.share.pack import pack_study
from klrepro.tools.tabulate.command import tabulate
from klrepro.util.errors import InputError
from klrepro.verl.logs.log import read_logs
from records import SMALL, expect_run, write_record

RATES = "grid: {actor.lr: [1e-4, 3e-4]}"
A_TEST_SCORE = re.compile(r"90\.0\\?%|strict 70|70\.0% strict|0\.900000|data-epoch=\"")


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text, arms="[grpo]"):
        path = tmp_path / "rates.yaml"  # by its whole path, since plans are cached by it
        path.write_text(f"purpose: a grid\nbase: mini\narms: {arms}\nseeds: [3, 8]\n{text}")
        return str(path)

    return write


def test_every_arm_runs_with_every_combination_and_seed(study):
    file = study(
        "grid: {actor: {lr: [1e-4, 3e-4]}, critic.lr: [0.1], reward: [strict, strict + format]}", "[kl_ppo, no_kl]"
    )
    runs = make_plan(file).runs
    cells = {(run.recipe.kl.placement, run.recipe.actor.lr, run.recipe.reward, run.seed) for run in runs}
    assert len(runs) == 16
    assert len(cells) == 16
    assert {run.seed for run in runs} == {3, 8}
    assert runs[0].arm == "kl_ppo-actor.lr_0.0001-critic.lr_0.1-reward_strict"
    assert len(make_plan(file, {"arms": "no_kl", "seeds": "5,"}).runs) == 4
    assert len(make_plan(file, {"arms": runs[0].arm, "seeds": "5,"}).runs) == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("grid: {actor.lr: 1e-4}", "needs a list"),
        ("grid: {actor.lr: [1e-4, 0.0001]}", "a value twice"),
        ("grid: {actor.rl: [1, 2]}", "'actor.lr'"),
        (f"grid: {{epochs: {list(range(1, 20))}, grpo.samples: {list(range(2, 20))}}}", "342 cells"),
        ("grid: {critic.lr: [0.1, 0.2]}", "critic.lr.*no effect"),
        (RATES + "\nrecipe: {verl: {actor_rollout_ref.actor.optim.lr: 2e-6}}", r"optim\.lr overrules actor\.lr"),
    ],
)
def test_a_grid_that_would_mislead_is_refused(study, text, cause):
    with pytest.raises(InputError, match=cause):
        make_plan(study(text))


def write_cells(file, results, settings=SMALL):
    """Writes two cells, of which the second is the better on dev, and the worse on test."""
    first, second = dict.fromkeys(run.arm for run in make_plan(file).runs)
    write_record(results, file, first, strict=(1, 9), dev=(1, 4), settings=settings)
    write_record(results, file, second, strict=(1, 7), dev=(1, 6), settings=settings)
    return results / "rates"


def last_column_of_the_opening(folder):
    return re.findall(r"^\| grpo.* \| (.*) \|$", opening_of(folder), re.MULTILINE)


def opening_of(folder):
    return (folder / "report.md").read_text().partition("Contents:")[0]


@pytest.mark.parametrize(
    ("grid", "figure"), [(RATES, "grid"), ("grid: {actor.lr: [1e-4, 3e-4], epochs: [2]}", "grid-grpo")]
)
def test_the_best_on_dev_is_chosen_and_its_test_score_is_the_result(study, tmp_path, grid, figure):
    folder = write_cells(study(grid), tmp_path)
    summary = write_reports(folder)
    assert summary["choice"]["best"] == [summary["arms"][1]["arm"]]
    assert f"The best on dev is {summary['arms'][1]['arm']}." in opening_of(folder)
    assert last_column_of_the_opening(folder) == ["-", "70.0% (39.7 to 89.2)"]
    assert (folder / f"figures/{figure}.png").exists()
    assert verify_study(folder).faults == []
    assert [row["actor.lr"] for row in csv.DictReader((folder / "tables/main.csv").open())] == ["0.0001", "0.0003"]
    on_dev = tabulate([str(folder)], split="dev")["rows"]
    assert {row["cell"]["actor.lr"]: row["epochs"][-1]["strict"] for row in on_dev} == {1e-4: 0.4, 3e-4: 0.6}

    # While a run is missing, the choice is open, and no test score is given as the result.
    expect_run(folder, summary["arms"][0]["arm"], 2)
    assert "70.0%" not in headline(write_reports(folder)).partition("best")[2]
    assert "Strict test" not in opening_of(folder)


def test_hidden_test_scores_are_in_no_report_until_they_are_shown(study, tmp_path):
    folder = write_cells(study(RATES), tmp_path, f"{SMALL} running.hide_test=true")

    files = ["report.md", "report.html", "tables/main.csv", "tables/main.tex"]

    def showing_a_test_score():
        texts = {"headline": headline(write_reports(folder))}
        texts |= {name: (folder / name).read_text() for name in files}
        assert verify_study(folder).faults == []
        return [name for name, text in texts.items() if A_TEST_SCORE.search(text)]

    assert showing_a_test_score() == []
    with pytest.raises(InputError, match="hides"):
        tabulate([str(folder)])
    show_test(folder)
    assert showing_a_test_score() == ["headline", *files]


def test_hidden_test_scores_are_not_in_the_summary_the_frames_or_an_audit(study, tmp_path):
    folder = write_cells(study(RATES), tmp_path, f"{SMALL} running.hide_test=true")
    metrics = next(folder.rglob("metrics.jsonl"))
    copy = shutil.copytree(folder, tmp_path / "copy") / metrics.relative_to(folder)
    copy.write_text('{"step": 1, "actor/ppo_kl": 0, "val-core/test/acc/mean@1": 0.9, "val-core/dev/acc/mean@1": 0.4}\n')

    assert re.findall(r'"strict": 0\.[79]\b', json.dumps(write_reports(folder))) == []
    assert set(klrepro.load(folder).answers.split) == {"dev"}
    assert klrepro.load(folder).runs.strict.isna().all()
    assert klrepro.load(folder, show_test=True).runs.strict.tolist() == [0.9, 0.7]
    assert read_logs(copy)[0].scores == {(1, "dev"): 0.4}
    assert read_logs(copy, show_test=True)[0].scores[1, "test"] == 0.9
    wandb_run = mock.Mock(summary={})
    send_news(RunRecord(metrics.parent), wandb_run, 0)
    sent = str([wandb_run.log.call_args_list, wandb_run.summary])
    assert "dev/strict" in sent
    assert not re.search(r"\btest[/_]", sent)
    show_test(folder)
    assert klrepro.load(folder).runs.strict.tolist() == [0.9, 0.7]


def test_load_gives_the_same_frames_packed_or_not(study, tmp_path):
    folder = write_cells(study(RATES), tmp_path)
    pack_study(folder, tmp_path / "packed")
    loose = klrepro.load(folder)
    packed = klrepro.load("packed")
    assert loose.runs.equals(packed.runs)
    assert loose.metrics.equals(packed.metrics)
    assert loose.answers.equals(packed.answers)
    assert loose.runs[["actor.lr", "strict", "dev_strict"]].to_numpy().tolist() == [[1e-4, 0.9, 0.4], [3e-4, 0.7, 0.6]]
    last = loose.answers.query("split == 'test' and epoch == 1").groupby("arm")[["strict", "lenient"]].mean()
    assert last.to_numpy().tolist() == [[0.9, 1], [0.7, 0.8]]
    assert loose.metrics["actor/entropy"].tolist() == [0.5, 0.5]
