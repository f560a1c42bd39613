"""An arm with an advantage, a loss or a plug-in of the user's: its plan, its record and its export."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from checkout import write_example_files
from klrepro.results.analysis.study import analyse
from klrepro.results.report.content import build_report
from klrepro.results.report.phrases import arm_labels
from klrepro.results.verify.records import _code_faults
from klrepro.run.plan.runs import make_plan, plan_naming_all_faults
from klrepro.run.supervisor.records import keep_code
from klrepro.spec.load import parse_settings
from klrepro.spec.own_files import check_files_unchanged, code_for_verl
from klrepro.spec.secrets import code_holds_a_secret
from klrepro.tools.replicate import _carried_code, code_named_by, run_to_repeat
from klrepro.util.errors import InputError
from klrepro.util.files import digest_of_file
from klrepro.util.paths import Folders
from klrepro.verl import algorithm_trial
from klrepro.verl.config.sameness import changed_since
from klrepro.verl.config.translate import ESTIMATOR, LOSS_MODE, grpo_fallback
from klrepro.verl.launch import launch_config
from klrepro.verl.scripts.exporting import export_arm
from klrepro.verl.trainer_settings import Attempt
from records import SMALL, planned, planned_run, write_record
from workspace import ROOT

LIBRARY = "verl.actor_rollout_ref.model.external_lib"
PLUG_IN = """
from verl.trainer.ppo.core_algos import register_adv_est, register_policy_loss

@register_adv_est("flat")
def flat(token_level_rewards, response_mask, **others):
    return token_level_rewards.sum(1), token_level_rewards

@register_adv_est("plain")
def plain(token_level_rewards, response_mask, **others):
    return token_level_rewards, token_level_rewards

@register_policy_loss("detached")
def detached(log_prob, **others):
    return log_prob.detach().mean(), {}

@register_policy_loss("simple")
def simple(log_prob, advantages, config, **others):
    return -(log_prob * advantages).sum() / config.global_batch_info["batch_num_tokens"], {}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/own-algorithm", tmp_path / "mine")
    monkeypatch.chdir(tmp_path / "mine")
    planned.cache_clear()  # a plan holds the checksums of this folder's files
    planned_run.cache_clear()
    return tmp_path / "mine"


def plan(settings="", study="study.yaml"):
    return make_plan(study, parse_settings(settings.split()))


def run_of(settings=""):
    return plan(f"arms=rank {settings}").runs[0]


def add_to(name, text):
    with Path(name).open("a") as file:
        file.write(text)


def tried_here(run, place):
    """Does the work of the trial's process in this one, and returns the fault."""
    from klrepro.verl.runtime.own_calls import AlgorithmError
    from klrepro.verl.runtime.trial import perform

    algorithm_trial._lay_out(run, place)
    try:
        perform(place)
    except (InputError, AlgorithmError) as error:
        return str(error)
    return None


def test_a_record_has_the_files_name_and_checksum_and_other_arms_have_no_new_key(folder):
    grpo, rank = (run.config.root["recipe"] for run in plan("parameters.tau=0.3").runs[:2])
    assert rank["loss"] == "rank.py:loss"
    assert rank["loss_sha256"] == digest_of_file(folder / "rank.py")
    assert rank["parameters"] == {"tau": 0.3}
    assert grpo.keys().isdisjoint({"label", "advantage", "loss", "parameters", "verl_sha256"})


def test_verls_own_names_choose_its_functions():
    verl = plan("arms=grpo advantage=rloo loss=gspo").runs[0].verl.flat
    assert verl[ESTIMATOR] == "rloo"
    assert verl[LOSS_MODE] == "gspo"


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("arms=grpo advantage=rlooo", "Did you mean 'rloo'"),
        ("arms=grpo loss=gsp", "Did you mean 'gspo'"),
        ("arms=grpo advantage=gae", "needs a critic"),
        ("arms=grpo loss=dro", "dro_beta"),
        ("arms=grpo parameters.tau=1", "parameter 'tau'"),
        ("arms=rank advantage=null loss=null", "parameter 'tau'"),
        ("loss=lost.py:loss", "lost.py"),
        (f"verl.{ESTIMATOR}=rloo", "would overrule"),
        ("arms=rank verl.actor_rollout_ref.actor.clip_ratio_high=0.3", "no effect"),
        ("parameters.a.b=1", "cannot be an argument"),
        ("parameters.tau=.nan", "finite"),
        ("parameters.api_key=abc", "secret"),
    ],
)
def test_a_faulty_setting_is_named(settings, named):
    with pytest.raises(InputError, match=named):
        plan(settings)


def test_a_grid_over_a_parameter_runs_the_baseline_once_and_labels_each_cell(tmp_path):
    add_to("study.yaml", "grid: {parameters.tau: [0.1, 0.4]}\n")
    runs = plan("seeds=1").runs
    assert {run.arm: run.recipe.parameters for run in runs} == {
        "grpo": {},
        "rank-tau_0.1": {"tau": 0.1},
        "rank-tau_0.4": {"tau": 0.4},
    }
    for run in runs:
        write_record(tmp_path, "study.yaml", run.arm)
    study = analyse(tmp_path / "study")
    assert arm_labels(study)["rank-tau_0.4"] == "Rank advantages with a tanh loss, parameters.tau=0.4"
    (grid,) = (table for table in build_report(study, None).tables if table.name == "grid")
    assert [row[:2] for row in grid.rows] == [["grpo", "-"], ["rank", "0.1"], ["rank", "0.4"]]


def test_arms_differ_by_their_functions_and_not_by_their_labels(folder):
    arm = (folder / "rank.yaml").read_text()
    (folder / "other.yaml").write_text(arm.replace("Rank", "Other"))
    with pytest.raises(InputError, match="only in label"):
        plan("arms=rank,other")
    add_to("rank.py", "second = loss\n")
    (folder / "other.yaml").write_text(arm.replace("rank.py:loss", "rank.py:second"))
    assert len(plan("arms=rank,other seeds=1").runs) == 2


def test_the_fallback_to_grpo_drops_both_functions():
    run = run_of("algorithm=ppo guard.last_resort=grpo")
    verl = run.verl_with(grpo_fallback(run.recipe)).flat
    assert verl[ESTIMATOR] == "grpo"
    assert verl[LOSS_MODE] == "vanilla"


@pytest.mark.parametrize(
    ("settings", "checksum"),
    [
        ("loss=code.py:f", "loss_sha256"),
        ("advantage=code.py:f", "advantage_sha256"),
        (f"{LIBRARY}=plug_in", "verl_sha256"),
        ("verl.reward.custom_reward_function.path=code.py verl.reward.custom_reward_function.name=f", "verl_sha256"),
        ("verl.data.custom_cls.path=pkg://plug_in verl.data.custom_cls.name=f", "verl_sha256"),
    ],
)
def test_an_edit_to_an_imported_file_makes_another_recipe(tmp_path, settings, checksum):
    for name in ("code.py", "plug_in.py"):
        add_to(name, "from beside import f\n")
    add_to("beside.py", "f = 1\n")
    before = run_of(settings)
    write_record(tmp_path, "study.yaml", "rank", 1, settings=f"{SMALL} {settings}")
    add_to("beside.py", "f = 2\n")
    assert changed_since(before.config, run_of(settings)) == [checksum]
    with pytest.raises(InputError, match="changed since"):
        check_files_unchanged(before.recipe)
    planned.cache_clear()
    write_record(tmp_path, "study.yaml", "rank", 2, settings=f"{SMALL} {settings}")
    with pytest.raises(InputError, match=checksum):
        analyse(tmp_path / "study")


def test_a_stored_run_without_a_checksum_of_its_plug_in_goes_on():
    add_to("plug_in.py", "")
    run = run_of(f"{LIBRARY}=plug_in")
    earlier = replace(run, recipe=run.recipe.model_copy(update={"verl_sha256": None}))
    assert changed_since(earlier.config, run) == []


def test_a_plug_in_on_pythons_path_is_the_users_and_an_installed_one_is_not(tmp_path, monkeypatch):
    add_to(tmp_path / "plug_in.py", "")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert list(code_for_verl(run_of(f"{LIBRARY}=[plug_in,yaml,json]").recipe)) == ["plug_in.py"]


def test_an_edit_while_a_run_starts_is_noticed_unless_it_runs_from_a_copy(tmp_path):
    from klrepro.verl.runtime.own_code import check_code_unchanged

    add_to("plug_in.py", "")
    run = run_of(f"{LIBRARY}=plug_in")
    launch_config(run, Attempt(0, {}, run.recipe.kl), [2], tmp_path)
    add_to("rank.py", "# edited\n")
    check_code_unchanged(tmp_path)
    assert digest_of_file(tmp_path / "algorithm/loss/rank.py") == run.recipe.loss_sha256
    add_to("plug_in.py", "# edited\n")
    with pytest.raises(InputError, match=r"plug_in\.py"):
        check_code_unchanged(tmp_path)


@pytest.mark.parametrize(
    ("kind", "function", "named"),
    [
        ("advantage", "lambda rewards: rewards.mean()", "shape ()"),
        ("advantage", "lambda rewards: rewards[:, None]", "shape (30, 1)"),
        ("advantage", "lambda token_rewards: token_rewards.sum(0)", "shape (7,)"),
        ("advantage", "lambda rewards: None", "returned None"),
        ("advantage", "lambda rewards, groups: rewards / rewards[groups == 0].std()", "NaN"),
        ("advantage", "lambda values: values", "algorithm=ppo"),
        ("advantage", "lambda scores: scores", "takes 'scores'"),
        ("advantage", "lambda rewards: rewards.nothing", "line 2 (AttributeError"),
        ("loss", "lambda log_prob: log_prob.mean()", "shape ()"),
        ("loss", "lambda log_prob: log_prob.sum(1)", "shape (30,)"),
        ("loss", "lambda log_prob: log_prob.log()", "NaN"),
        ("loss", "lambda log_prob: log_prob.detach()", "no gradient"),
        ("loss", "lambda old_log_prob: old_log_prob", "no gradient"),
        ("loss", "lambda log_prob: log_prob.sign()", "gradient of 0"),
        ("loss", "lambda log_prob, old_log_prob: ((log_prob - old_log_prob) ** 2).sqrt()", "NaN in its gradient"),
        ("loss", "lambda log_prob: (log_prob, {'rows': log_prob.sum(1)})", "metric 'rows'"),
    ],
)
def test_the_trial_names_a_faulty_function(tmp_path, kind, function, named):
    add_to("faulty.py", f"import torch\nf = {function}\n")
    fault = tried_here(run_of(f"{kind}=faulty.py:f"), tmp_path / "trial")
    assert f"{kind} faulty.py:f" in fault
    assert named in fault


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_an_advantage_may_do_with_or_without_a_critic(tmp_path, algorithm):
    add_to("any.py", f"def f(rewards, values=None):\n    assert (values is None) == {algorithm == 'grpo'}\n")
    add_to("any.py", "    return rewards\n")
    assert tried_here(run_of(f"advantage=any.py:f algorithm={algorithm}"), tmp_path / "trial") is None


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (f"verl.{ESTIMATOR}=plane", "Did you mean 'plain'"),
        (f"verl.{LOSS_MODE}=simpel", "Did you mean 'simple'"),
        ("verl.reward.reward_manager.name=niave", "Did you mean 'naive'"),
        ("advantage=flat", "shape (30,)"),
        ("loss=detached", "no gradient"),
        (f"{LIBRARY}=lost", "No module named 'lost'"),
        ("advantage=plain loss=simple", None),
    ],
)
def test_the_trial_checks_a_plug_in_likewise(tmp_path, folder, monkeypatch, settings, named):
    from verl.trainer.ppo import core_algos

    monkeypatch.setattr(core_algos, "ADV_ESTIMATOR_REGISTRY", dict(core_algos.ADV_ESTIMATOR_REGISTRY))
    monkeypatch.setattr(core_algos, "POLICY_LOSS_REGISTRY", dict(core_algos.POLICY_LOSS_REGISTRY))
    monkeypatch.syspath_prepend(folder)
    add_to("plug_in.py", PLUG_IN)
    fault = tried_here(plan(f"arms=grpo {LIBRARY}=plug_in {settings}").runs[0], tmp_path / "trial")
    sys.modules.pop("plug_in", None)
    assert fault is None if named is None else named in fault


def test_plan_refuses_a_parameter_that_no_function_names(workspace, folder):
    done = workspace.klrepro("plan", folder / "study.yaml", "--set", "parameters.tua=0.3")
    assert done.returncode == 2
    assert "'tua'" in done.stderr


def test_the_manuals_example_passes_its_trial_beside_an_arm_with_a_helper_of_the_same_name(folder):
    write_example_files(folder)
    for number in (1, 2):
        (folder / f"v{number}").mkdir()
        add_to(f"v{number}/beside.py", f"VERSION = {number}\n")
        add_to(f"v{number}/code.py", f"import beside\nassert beside.VERSION == {number}\nf = lambda rewards: rewards\n")
        add_to(f"v{number}.yaml", f"advantage: v{number}/code.py:f\n")
    assert len(plan_naming_all_faults("mini", {"arms": "grpo,median,v1,v2", "parameters.cap": 1.5}).runs) == 4


def test_a_plan_without_code_of_the_users_starts_no_trial(monkeypatch):
    monkeypatch.delattr(algorithm_trial, "_outcomes")
    monkeypatch.setenv("VERL_USE_EXTERNAL_MODULES", "klrepro.cpu.plugin")
    assert plan_naming_all_faults("mini", {"arms": "grpo", "loss": "gspo"}).runs


def test_the_report_names_the_method_and_draws_its_metrics(tmp_path, folder):
    write_record(tmp_path, "study.yaml", "rank", metrics=lambda step: {"loss/saturated": step / 10})
    report = build_report(analyse(tmp_path / "study"), None)
    (section,) = (section for section in report.sections if section.name == "methods")
    values = {value for _, _, value in section.tables[0].rows}
    assert {"rank.py:advantage", "rank.py:loss", "tau=0.2", digest_of_file(folder / "rank.py")} < values
    assert "Rank advantages with a tanh loss" in values
    assert "saturated" in section.charts[0].caption


def test_a_run_is_repeated_from_the_code_in_its_record(tmp_path, folder, monkeypatch):
    add_to("rank.py", "import beside\n")
    for name in ("beside.py", "plug_in.py"):
        add_to(name, "")
    add_to("pay.py", "def pay(output):\n    return len(output)\n")
    settings = f"{SMALL} {LIBRARY}=plug_in reward=pay.py:pay"
    record = write_record(tmp_path, "study.yaml", "rank", settings=settings)
    keep_code(record, planned_run("study.yaml", "rank", settings, 1), print)
    manifest = record.read_manifest()
    assert "loss=rank.py:loss" in code_named_by(manifest.recipe)
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(folder)
    with _carried_code(record, tmp_path / "copy") as carried:
        run = run_to_repeat(manifest, None, Path(), carried)
    assert changed_since(manifest.config, run) == []
    assert run.recipe.verl_sha256 == manifest.recipe.verl_sha256
    assert "code/loss/beside.py" in record.checksums()
    assert list(_code_faults(record, manifest.recipe)) == []
    add_to(record.code_folder("loss") / "beside.py", "# edited\n")
    assert len(list(_code_faults(record, manifest.recipe))) == 1


def test_code_with_a_secret_stays_out_of_the_record(tmp_path):
    add_to("rank.py", "API_KEY = 'abc'\n")
    record = write_record(tmp_path, "study.yaml", "rank")
    told = []
    keep_code(record, run_of(), told.append)
    assert not record.code_folder("loss").exists()
    assert "secret" in told[0]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("source", "is_secret"),
    [
        ("client(api_key='abc')", True),
        ("def f(x, password='abc'): pass", True),
        ("os.environ['JUDGE_KEY'] = 'abc'", True),
        ("headers = {'Authorization': 'abc'}", True),
        ("# sk-FAKE1234", True),
        ("api_key = os.environ['JUDGE_KEY']", False),
        ("headers = {'Authorization': f'Bearer {key}'}", False),
        ("from huggingface_hub import hf_hub_download\ntoken = '<eos>'", False),
    ],
)
def test_a_secret_in_code_is_told_from_its_name(source, is_secret):
    assert code_holds_a_secret(source.encode()) == is_secret


def test_an_export_registers_both_functions_without_klrepro(tmp_path, model_folder):
    add_to("plug_in.py", "")
    runs = make_plan("study.yaml", {"arms": "rank", "model.name": str(model_folder), LIBRARY: "plug_in"}).runs
    script = Path(export_arm(runs, tmp_path / "out", Folders()).script).read_text()
    assert "external_lib=[plug_in,klrepro_own_algorithm]" in script
    code = """
import sys, torch, plug_in, klrepro_own_algorithm
from verl.trainer.ppo.core_algos import get_adv_estimator_fn, get_policy_loss_fn
get_policy_loss_fn("own_loss")
advantages, _ = get_adv_estimator_fn("own_advantage")(torch.tensor([[0.0], [1.0]]), torch.ones(2, 1), "aa", None)
assert advantages.tolist() == [[-1], [1]]
assert "klrepro" not in sys.modules
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "out/modules")}
    assert subprocess.run([sys.executable, "-P", "-c", code], env=environment).returncode == 0
