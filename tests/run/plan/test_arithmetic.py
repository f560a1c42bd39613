import pytest

from klrepro.cli.workflow.study import plan_workflow
from klrepro.machine.arithmetic import PORTABLE_VARIABLES
from klrepro.run.plan.runs import make_plan
from klrepro.spec.load import parse_settings
from klrepro.util.errors import InputError
from klrepro.verl.launch import worker_variables
from records import SMALL, machine, write_record


def first_run(study, settings=""):
    return make_plan(study, parse_settings(settings.split()) | {"arms": "kl_ppo"}).runs[0]


@pytest.mark.parametrize(
    ("study", "settings", "has_avx2", "arithmetic"),
    [
        ("mini", "", True, "portable"),
        ("mini", "", False, "native"),
        ("mini", "arithmetic=native", True, "native"),
        ("mini", "hardware.device=cuda", True, "native"),
        ("smol", "", True, "native"),
        ("smol", "arithmetic=portable", True, "portable"),
        ("skill", "", True, "portable"),
    ],
)
def test_a_run_is_portable_where_it_asks_or_has_the_tiny_model_and_the_record_says_so(
    monkeypatch, tmp_path, study, settings, has_avx2, arithmetic
):
    monkeypatch.setattr("klrepro.machine.arithmetic.has_avx2", lambda: has_avx2)
    run = first_run(study, settings)
    is_fused = run.verl.tree["critic"]["optim"]["override_optimizer_config"] == {"fused": True}
    has_variables = PORTABLE_VARIABLES.items() <= worker_variables(run, machine(1), tmp_path).items()
    assert run.recipe.arithmetic == arithmetic
    assert is_fused == (arithmetic == "portable")
    assert has_variables == (arithmetic == "portable")
    assert ("arithmetic" in run.changes) == ("arithmetic" in settings)


@pytest.mark.parametrize(("study", "has_avx2", "why"), [("paper", True, "on the CPU"), ("mini", False, "AVX2")])
def test_portable_arithmetic_is_refused_where_it_would_not_hold(monkeypatch, study, has_avx2, why):
    monkeypatch.setattr("klrepro.machine.arithmetic.has_avx2", lambda: has_avx2)
    with pytest.raises(InputError, match=why):
        first_run(study, "arithmetic=portable")


def test_a_study_of_an_earlier_release_keeps_its_arithmetic_and_its_evaluations(tmp_path):
    config = {"study": "mini", "results": str(tmp_path), "set": SMALL}
    assert plan_workflow(config).plan.recipe.arithmetic == "portable"
    record = write_record(tmp_path, settings=f"{SMALL} arithmetic=native")
    manifest = record.read_manifest()
    stored_recipe = manifest.config.root["recipe"]
    del stored_recipe["arithmetic"]
    del stored_recipe["eval_every"]
    record.write_manifest(manifest)
    for run in plan_workflow(config).plan.runs:
        assert run.recipe.arithmetic == "native"
        assert run.recipe.eval_every is None
