"""The manual against the product. test_studies.py runs the README's commands, since they train."""

import os
import re
import shlex
import subprocess

import pytest

import reference_page
from checkout import OFFLINE, PROJECT, commands_in, copy_checkout, make_environment, write_example_files
from klrepro.run.plan.runs import make_plan
from klrepro.util.yaml_text import read_yaml
from workspace import PROBES, ROOT

PAGES = [ROOT / "README.md", ROOT / "results/reference/README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.slow
def test_the_reviewers_commands_work_in_the_light_install(tmp_path):
    copy_checkout(checkout := tmp_path / "klrepro")
    make_environment(tmp_path / "light")
    environment = os.environ | OFFLINE | {"PATH": f"{tmp_path}/light/bin:{os.environ['PATH']}"}
    environment |= {"PYTHONPATH": str(PROBES), "KLREPRO_TEST_CONTACTS": str(tmp_path / "contacts.txt")}
    commands = commands_in("docs/checking.md")
    assert commands[0][0] == "pip install ."
    for command, comment in commands:
        done = subprocess.run(["bash", "-c", command], cwd=checkout, env=environment, capture_output=True, text=True)
        assert done.returncode == ("exits with 1" in comment), (command, done.stdout, done.stderr)
        assert "Traceback" not in done.stderr
    example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/checking.md").read_text(), re.DOTALL)[0]
    printed = subprocess.check_output([tmp_path / "light/bin/python", "-c", example], cwd=checkout, env=environment)
    assert re.search(rb"lenient.*Name: output", printed, re.DOTALL)
    assert (tmp_path / "light/bin/klrepro").exists()
    assert not (tmp_path / "contacts.txt").exists()


def test_ci_runs_the_readmes_test_command_and_no_other_is_left_out():
    commands = [command for command, _ in commands_in("README.md")]
    assert [shlex.split(command)[1] for command in commands] == ["snakemake", "klrepro", "pytest"]
    assert f"\n{commands[-1]} " in (ROOT / ".ci/run").read_text()


def test_the_examples_of_new_arms_and_studies_can_be_planned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_example_files(tmp_path)
    assert make_plan("mini", {"arms": "fixed_kl"}).runs[0].verl.tree["algorithm"]["kl_ctrl"]["type"] == "fixed"
    assert make_plan("skill", {"arms": "median"}).recipe.label
    assert make_plan("mini", {"reward": "strict + brevity.py:brevity"}).recipe.reward_sha256
    assert make_plan("small.yaml").recipe.model.name == "Qwen/Qwen2.5-1.5B-Instruct"
    assert [run.recipe.kl.coef for run in make_plan("coefficient.yaml", {"seeds": 1}).runs] == [0.001, 0.01]
    assert "grpo-lr_0.0001-samples_5" in {run.arm for run in make_plan("rates.yaml").runs}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}, target


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_page_on_development_names_files_that_exist():
    named = re.findall(r"`([\w/]+\.(?:py|yaml))`", (ROOT / "docs/development.md").read_text())
    assert len(named) > 20
    assert [name for name in named if not ((ROOT / name).exists() or (ROOT / "src/klrepro" / name).exists())] == []


def test_the_reference_is_what_the_schemas_give():
    assert reference_page.PAGE.read_text() == reference_page.page(), "run tests/reference_page.py"


def test_the_manual_stays_short():
    pages = list(ROOT.glob("docs/*.md"))
    assert len(pages) <= 10
    assert sum(len(page.read_text().split()) for page in [*pages, ROOT / "README.md"]) <= 20_000


def test_the_citation_is_of_this_version():
    citation = read_yaml(ROOT / "CITATION.cff")
    assert citation["version"] == PROJECT["version"]
    assert citation["license"] == PROJECT["license"]
