import json
import re

import pytest

from klrepro.machine.gpus import Gpu
from klrepro.machine.hardware import Machine
from klrepro.record.provenance import hardware_used
from klrepro.run.plan.estimate import estimate_cost
from klrepro.run.plan.runs import make_plan
from klrepro.run.plan.scaled_time import CoreSpeed
from klrepro.spec.load import parse_settings
from klrepro.util.paths import Folders
from records import machine, write_record

TIMED = {"timing_s/step": 10, "timing_s/save_checkpoint": 2, "timing_s/testing": 5}


# Fixed speeds, so that no test depends on this machine's.
ZEN_3 = CoreSpeed(flops=90e9, python=0.72)
ZEN_5 = CoreSpeed(flops=216e9, python=1.0)
TWO_CORES = Machine((), 2, 25)
FIVE_NUMBERS = (
    "arms=grpo model.name=HuggingFaceTB/SmolLM2-135M-Instruct precision=float32 data.train=512 data.dev=200 "
    "data.test=8 data.shots=1 batch_size=16 grpo.samples=8 actor.mini_batch=8 micro_batch=32 eval_every=4"
)


@pytest.fixture
def folders(tmp_path):
    return Folders(tmp_path / "results", tmp_path / "scratch")


def finish_a_run(results, study="mini", on=None, **changed):
    hardware = hardware_used(on or machine(0), make_plan(study, {"seeds": 1}).recipe.hardware)
    return write_record(results, study, metrics=lambda step: TIMED, hardware=hardware, **changed)


def test_paper_rests_on_public_timings_and_arithmetic(folders):
    estimate = estimate_cost(make_plan("paper"), machine(0), folders)
    assert estimate.runs == 9
    assert estimate.steps == 1260
    assert estimate.at_once == 1
    assert estimate.save_hours == pytest.approx(3 * (2 * 2 * 24 + 18 * 12) * 7.616 / 0.68 / 3600, abs=0.01)
    assert estimate.wall_hours == pytest.approx(140 * 3 * (38 + 38 + 162.5) / 3600 + estimate.save_hours, abs=0.01)
    assert re.search(r"kl_ppo, no_kl: 2 of 4m29s.* 9% .*48m49s", estimate.basis)
    assert estimate.gpu_memory_gb == pytest.approx(0.75 * 80 + 12 * 7.62 / 8 + 2, abs=0.1)  # grpo, with its Adam
    assert estimate.disk_gb == pytest.approx(7.616 * (2 * 2 * 12 + 9 * 2), abs=0.1)
    assert "public logs" in estimate.basis


def test_more_cards_shorten_the_wait_and_take_more_disk(folders):
    plan = make_plan("origin", {"arms": "kl_ppo", "seeds": 9})
    one = estimate_cost(plan, machine(1), folders)
    eight = estimate_cost(plan, machine(8), folders)
    assert one.gpu_hours == eight.gpu_hours
    assert eight.wall_hours == pytest.approx(one.wall_hours * 2 / 9, abs=0.01)
    assert eight.disk_gb - one.disk_gb == pytest.approx(7 * 0.494 * 2 * 2 * 12, abs=0.1)


def test_a_finished_run_speaks_for_the_arms_that_do_the_same_work(folders):
    finish_a_run(folders.results)  # 8 s a step, 2 s a save, and 5 s for its 20 problems
    ppo = estimate_cost(make_plan("mini", {"arms": "kl_ppo,no_kl"}), machine(0), folders, at_once=1)
    assert ppo.wall_hours * 3600 == pytest.approx(2 * (16 * 8 + 4 * 2 + 9 * 320 * 5 / 20), abs=2)
    assert ppo.gpu_hours == 0
    assert "finished runs" in ppo.basis
    basis = estimate_cost(make_plan("mini"), machine(0), folders).basis
    assert "Time of kl_ppo, no_kl is measured" in basis
    assert "Time of grpo is measured" not in basis


def test_another_machines_run_an_unfinished_one_and_a_damaged_one_do_not_count(folders):
    finish_a_run(folders.results, "origin", machine(1, gibibytes=40))
    finish_a_run(folders.results, "origin", machine(1), seed=2, status="unfinished")
    (finish_a_run(folders.results, "origin", machine(1), seed=3).folder / "metrics.jsonl").write_text("{\n")
    plan = make_plan("origin", {"arms": "kl_ppo"})
    assert "Time is not measured" in estimate_cost(plan, machine(1), folders).basis
    finish_a_run(folders.results, "origin", machine(1), seed=4)
    assert "Time is measured" in estimate_cost(plan, machine(1), folders).basis


def test_an_unknown_model_gets_no_invented_figure(folders):
    estimate = estimate_cost(make_plan("origin", {"model.name": "some/model"}), machine(1), folders)
    assert estimate.gpu_hours is None
    assert estimate.wall_hours is None
    assert estimate.gpu_memory_gb is None
    assert estimate.disk_gb is None


@pytest.fixture
def minutes_on(folders, monkeypatch):
    def minutes(core, study, settings=""):
        monkeypatch.setattr("klrepro.run.plan.scaled_time.measure_core", lambda: core)
        monkeypatch.setattr("klrepro.run.plan.scaled_time.has_bfloat16", lambda: core is ZEN_5)
        plan = make_plan(study, settings if isinstance(settings, dict) else parse_settings(settings.split()))
        hours = estimate_cost(plan, TWO_CORES, folders).wall_hours
        return None if hours is None else 60 * hours

    return minutes


@pytest.fixture
def five_numbers(tmp_path):
    questions = (f"What is the smallest of 31, 76, {10 + n % 90}, {10 + n // 90}, 23?" for n in range(800))
    path = tmp_path / "numbers.jsonl"
    path.write_text("".join(json.dumps({"question": question, "answer": "10"}) + "\n" for question in questions))
    own = {"data.source": str(path), "data.system": "Answer briefly.", "data.prompt": "{question}"}
    return parse_settings(FIVE_NUMBERS.split()) | own


@pytest.mark.parametrize(
    ("core", "study", "settings", "measured"),
    [
        (ZEN_3, "mini", "", 3.9),
        (ZEN_5, "mini", "", 3.2),
        (ZEN_3, "skill", "", 32),
        (ZEN_3, "smol", "arms=kl_ppo precision=float32", 198),
        (ZEN_3, "smol", "arms=grpo precision=float32", 208),
        (ZEN_5, "smol", "arms=no_kl precision=bfloat16", 98),
    ],
)
def test_a_cpu_study_is_within_a_factor_of_two_of_what_it_took(minutes_on, core, study, settings, measured):
    assert measured / 2 < minutes_on(core, study, settings) < measured * 2


def test_short_answers_take_little_time_and_answers_of_any_length_give_no_figure(minutes_on, five_numbers):
    assert 5 < minutes_on(ZEN_3, "smol", five_numbers | {"rollout.max_response_tokens": 8}) < 30
    assert minutes_on(ZEN_3, "smol", five_numbers | {"rollout.max_response_tokens": 256}) is None


def test_on_gpus_the_time_follows_tokens_parameters_and_the_card(folders):
    def step_hours(card="NVIDIA H100 80GB HBM3", **settings):
        plan = make_plan("one_gpu", {"model.name": "Qwen/Qwen2.5-7B"} | settings)
        estimate = estimate_cost(plan, Machine((Gpu("0", "", card, 141, 9),), 16, 128), folders)
        if estimate.wall_hours is None:
            return None
        return estimate.wall_hours - estimate.save_hours

    usual = step_hours()
    assert step_hours("NVIDIA A100-SXM4-80GB") / usual == pytest.approx(989 / 312, rel=0.01)
    assert step_hours(**{"model.name": "Qwen/Qwen3-4B"}) / usual == pytest.approx(4.02 / 7.62, rel=0.01)
    assert step_hours(**{"rollout.max_response_tokens": 100}) / usual == pytest.approx(0.5, rel=0.01)
    assert step_hours(**{"model.name": "Qwen/Qwen2.5-1.5B"}) is None


def test_a_tied_model_is_loaded_whole_on_every_rank(folders):
    plan = make_plan("paper", {"model.name": "Qwen/Qwen2.5-3B", "arms": "grpo", "seeds": 1})
    assert estimate_cost(plan, machine(8), folders).host_memory_gb > 8 * 4 * 3.08


def test_without_gradient_checkpointing_a_full_pass_of_one_gpu_does_not_fit(folders):
    plan = make_plan("one_gpu", {"running.gradient_checkpointing": False})
    assert estimate_cost(plan, machine(1), folders).gpu_memory_gb > 80
