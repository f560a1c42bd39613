"""klrepro, installed outside its checkout."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from checkout import OFFLINE, PROJECT, commands_in, copy_checkout, make_environment, write_example_files
from klrepro.util.files import digest_of_file
from klrepro.util.paths import REFERENCE_RESULTS
from workspace import PROBES, Workspace


class Installed(Workspace):
    def __init__(self, folder, source, extra=None):
        super().__init__(folder / "empty")
        self.folder.mkdir()
        self.commit = copy_checkout(checkout := folder / "checkout")
        self.package = make_environment(folder / "an environment", extra) / "klrepro"
        self.python = folder / "an environment/bin/python"
        self.environment |= OFFLINE | {"PYTHONPATH": str(PROBES)}
        place = f"git+{checkout.as_uri()}"
        if source == "wheel":
            subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=checkout, check=True)
            place = next(checkout.glob("dist/*.whl")).as_uri()
        requirement = f"klrepro{f'[{extra}]' if extra else ''} @ {place}"
        subprocess.run([self.python, "-m", "pip", "install", requirement], env=self.environment, check=True)
        checkout.rename(folder / "out of reach")

    def contents(self):
        return {path: path.is_file() and digest_of_file(path) for path in self.package.rglob("*")}


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_the_light_install_verifies_and_says_how_to_train(tmp_path, source):
    installed = Installed(tmp_path, source)
    before = installed.contents()
    done = installed.klrepro("verify", REFERENCE_RESULTS / "controls", "--json")
    assert json.loads(done.stdout)["ok"], done.stdout
    for command in (["reproduce"], ["plan", "mini", "--set", "verl.data.shuffle=false"]):
        done = installed.klrepro(*command)
        assert done.returncode == 2
        assert "with the extra [train]" in done.stderr
    (run, *_) = (plan := json.loads(installed.klrepro("plan", "paper", "--json").stdout))["runs"]
    assert run["verl"] is None
    assert plan["estimate"]["gpu_hours"] > 200
    assert plan["claims"][0]["tested"]
    assert installed.klrepro("--version").stdout == f"klrepro {PROJECT['version']}\n"
    assert installed.contents() == before
    assert list(installed.folder.iterdir()) == []

    bundled = installed.package / "bundled/results/reference"
    summaries = {path.relative_to(REFERENCE_RESULTS) for path in REFERENCE_RESULTS.glob("*/summary.json")}
    entries = {Path("skill/archive.json"), Path("skill/records.zip")}
    assert {path.relative_to(bundled) for path in bundled.rglob("*.*")} == summaries | entries

    ask = "from klrepro.record.provenance import current_commit; print(current_commit())"
    said = subprocess.run([installed.python, "-c", ask], env=installed.environment, capture_output=True, text=True)
    assert said.stdout.strip() == (installed.commit if source == "git" else "None")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """One for both tests, which then train the starting model once."""
    return Installed(tmp_path_factory.mktemp("wheel"), "wheel", "train")


@pytest.mark.slow
def test_the_wheel_runs_the_default_study_in_an_empty_folder_and_ppo_learns(installed):
    before = installed.contents()
    shorter = [f"--set={setting}" for setting in ("epochs=2", "data.dev=4", "data.test=160")]
    outcome = installed.watch([installed.python.with_name("klrepro"), "reproduce", "--arms=kl_ppo", *shorter])
    assert outcome.exit_code == 0, outcome.output
    manifest = installed.record("mini/kl_ppo/seed-1").read_manifest()
    assert manifest.status == "complete"
    assert manifest.commit is None
    # After one epoch, PPO's gain depends too much on the seed: from 5 to 28 points.
    before_training, _, trained = installed.summary("mini")["runs"][0]["epochs"]
    assert trained["strict"] - before_training["strict"] >= 0.2
    start, end = installed.summary("mini")["sampled"]
    assert start["pass_at"]["1"] < end["pass_at"]["1"] < end["pass_at"]["4"]
    assert installed.klrepro("verify", "results").returncode == 0
    assert installed.contents() == before
    assert installed.contacts() == []
    assert outcome.survivors() == []


@pytest.mark.slow
def test_the_manuals_whole_example_trains_as_written_and_dapo_filters(installed):
    write_example_files(installed.folder)
    for command, _ in commands_in("docs/extending.md")[:3]:
        outcome = installed.watch([installed.python.with_name("klrepro"), *command.split()[1:]])
        assert outcome.exit_code == 0, outcome.output
    record = installed.record("shop/careful/seed-1")
    steps = record.steps()
    recipe = record.read_manifest().recipe
    dropped = [line.metrics.get("training/filter_groups/evicted_samples", 0) for line in steps]
    assert sum(dropped) > 0
    for line, count in zip(steps, dropped, strict=True):  # so no group that was trained on lacked a signal
        assert line.metrics["training/groups_without_signal"] == pytest.approx(
            count / (line.metrics["training/samples"] / 3)
        )
    assert {round(line.metrics["critic/score/max"], 3) for line in steps} & {0.2, 1.2}
    assert recipe.reward_sha256 == digest_of_file(installed.folder / "rewards.py")
    assert str(installed.folder) not in (record.folder / "manifest.json").read_text()
    assert installed.contacts() == []
