"""What people who know Snakemake try first."""

import os
import re
import shutil
import zipfile

import pytest

from checkout import code_blocks
from klrepro.cli.workflow.study import plan_workflow, read_workflow
from klrepro.util.files import write_atomically
from records import SMALL, write_record
from workspace import ROOT

pytestmark = pytest.mark.slow  # each starts Snakemake

ONE_RUN = ("arms=kl_ppo", f"set={SMALL}")


def snakemake(workspace, *arguments):
    """Runs Snakemake without --cores."""
    return workspace.watch([workspace.python, "-m", "snakemake", "--snakefile", ROOT / "Snakefile", *arguments])


@pytest.fixture
def finished(workspace):
    """A finished run, as a release that wrote no status.txt left it."""
    study = plan_workflow({"study": "mini", "arms": "kl_ppo", "set": SMALL})
    write_record(workspace.folder / "results")
    assert workspace.reproduce(*ONE_RUN, target="problems").exit_code == 0
    write_atomically(workspace.folder / study.model_marker, "")
    return study


@pytest.mark.parametrize(
    ("flag", "shown"),
    [
        ("-n", "wildcards: study=paper, arm=grpo, seed=3"),
        ("--dag", r"train\nseed: 2"),
        ("--summary", "results/paper/tables/main.tex"),
        ("--list-rules", "smoke_test"),
    ],
)
def test_paper_can_be_looked_at_without_gpus_and_nothing_is_written(workspace, flag, shown):
    outcome = snakemake(workspace, flag, "--config", "study=paper")
    assert outcome.exit_code == 0, outcome.output
    assert shown in outcome.output
    assert {path.name for path in workspace.folder.iterdir()} <= {".snakemake", "terminal.txt"}


def test_the_readmes_graph_is_the_one_that_snakemake_draws(workspace):
    def edges(text):
        lines = [line.strip() for line in text.splitlines()]
        names = dict(line.removesuffix("]").split("[") for line in lines if line.startswith("id") and "[" in line)
        return {tuple(names[end] for end in line.split(" --> ")) for line in lines if " --> " in line}

    drawn = snakemake(workspace, "--rulegraph", "mermaid-js", "--config", "study=paper").output
    assert edges(drawn)
    assert edges(*code_blocks("docs/running.md", "mermaid")) == edges(drawn)


def test_the_linter_misses_only_conda(workspace):
    """Every job runs in the one environment that has klrepro."""
    titles = set(re.findall(r"^ +\* (.*):$", snakemake(workspace, "--lint").output, re.MULTILINE))
    assert titles == {"Specify a conda environment or container for each rule."}


@pytest.mark.parametrize(
    "config",
    [{"study": "paper", "results": "a b", "svamp": "c", "entity": "d"}, {"study": "overlap", "set": "actor.lr=1"}],
)
def test_jobs_read_the_very_plan_that_was_made(config, tmp_path):
    made = plan_workflow(config | {"seeds": 1})
    (tmp_path / "plan.json").write_text(made.as_json())
    read = read_workflow(tmp_path / "plan.json")
    assert read == made
    assert read.plan_file == made.plan_file
    assert read.plan.runs[0].config.digest == made.plan.runs[0].config.digest


def test_a_job_does_not_plan_again(workspace):
    workspace.reproduce("set=data.test=4", target="problems")
    (plan,) = workspace.folder.glob("scratch/mini/plans/*.json")
    plan.write_text(plan.read_text().replace('"test": 4', '"test": 5'))
    job = [workspace.python, "-m", "klrepro.cli.workflow.jobs", "--plan", plan, "--log", "a.log", "problems"]
    assert "and 5 test problems" in workspace.watch(job).output


@pytest.mark.parametrize(
    ("target", "exit_code", "shown"),
    [
        ("results/collapse-origin/tables/main.csv", 0, "Study 'collapse' over 'origin'"),
        ("results/origin/grpo/seed-2/manifest.json", 0, "output: results/origin/grpo/seed-2/status.txt"),
        ("results/mini/grpo/seed-2/manifest.json", 2, "seeds=N"),
        ("results/mini/report.md results/pilot/report.md", 2, "results/pilot/report.md is not"),
        ("results/mimi/report.md", 2, "'mini'"),
    ],
)
def test_a_target_names_its_study(workspace, target, exit_code, shown):
    outcome = snakemake(workspace, "-n", *target.split())
    assert outcome.exit_code == exit_code, outcome.output
    assert shown in outcome.output


def test_files_are_built_by_name_and_forcing_keeps_the_run(workspace, finished):
    results = workspace.folder / "results/mini"
    record = workspace.record("mini/kl_ppo/seed-1")
    checksums = record.checksums()
    manifest = record.read_manifest()
    assert workspace.reproduce(*ONE_RUN, target="results/mini/kl_ppo/seed-1/manifest.json").exit_code == 0
    assert (record.folder / "status.txt").read_text() == "complete\n"
    forced = workspace.reproduce(*ONE_RUN, flags=["--forcerun=train", "--until=train", "--cores=1"]).output
    assert "never overwrites a finished run" in forced
    assert "seed-1 is finished" in forced
    assert record.checksums() == checksums
    assert record.read_manifest() == manifest

    write_atomically(workspace.folder / finished.evaluation_marker, "")
    assert workspace.reproduce(*ONE_RUN, target="results/mini/tables/main.csv").exit_code == 0
    figure, *others = sorted(results.glob("figures/*.png"))
    drawn = figure.read_bytes()
    figure.unlink()
    assert workspace.reproduce(*ONE_RUN, target=os.path.relpath(figure, workspace.folder)).exit_code == 0
    assert figure.read_bytes() == drawn
    unknown = workspace.reproduce(*ONE_RUN, target="results/mini/figures/nothing.png")
    assert unknown.exit_code == 2
    assert "Unknown figure 'nothing'" in unknown.output

    outcome = snakemake(workspace, "--report", "report.zip", "--config", *ONE_RUN)
    assert outcome.exit_code == 0, outcome.output
    held = {name.rpartition("/")[2] for name in zipfile.ZipFile(workspace.folder / "report.zip").namelist()}
    assert {"main.csv", "main.tex", figure.name, *(other.name for other in others)} <= held

    shutil.rmtree(record.folder / "answers")
    (record.folder / "manifest.json").unlink()
    assert "status.txt says" in workspace.reproduce(*ONE_RUN).output


def test_a_folder_whose_name_looks_like_a_number_keeps_its_name(workspace):
    outcome = workspace.reproduce("study=mini", "arms=grpo", "results=2027_01_02", "scratch=1.10", flags=["-n"])
    assert "2027_01_02/mini/summary.json" in outcome.output
    assert "1.10/mini/logs" in outcome.output
