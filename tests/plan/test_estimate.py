import pytest

from klrepro.plan.estimate import estimate_cost
from klrepro.plan.runs import make_plan
from klrepro.record.provenance import hardware_used
from klrepro.util.paths import Folders
from records import machine, write_record

TIMED = {"timing_s/step": 10, "timing_s/save_checkpoint": 2, "timing_s/testing": 5}


@pytest.fixture
def folders(tmp_path):
    return Folders(tmp_path / "results", tmp_path / "scratch")


def finish_a_run(results, study="mini", on=None, **changed):
    hardware = hardware_used(on or machine(0), make_plan(study, {"seeds": 1}).recipe.hardware)
    return write_record(results, study, metrics=lambda step: TIMED, hardware=hardware, **changed)


def test_paper_rests_on_public_timings_and_arithmetic(folders):
    estimate = estimate_cost(make_plan("paper"), machine(0), folders)
    assert (estimate.runs, estimate.steps, estimate.at_once) == (9, 1260, 1)
    assert estimate.save_hours == pytest.approx(3 * (2 * 2 * 24 + 18 * 12) * 7.616 / 0.68 / 3600, abs=0.01)
    assert estimate.wall_hours == pytest.approx(140 * 3 * (38 + 38 + 162.5) / 3600 + estimate.save_hours, abs=0.01)
    assert "Saves of kl_ppo, no_kl: 2 of 4m29s a run, 9% of its time. A fault can lose up to 48m49s." in estimate.basis
    assert estimate.gpu_memory_gb == pytest.approx(0.75 * 80 + 12 * 7.62 / 8 + 2, abs=0.1)  # grpo, with its Adam
    assert estimate.disk_gb == pytest.approx(7.616 * (2 * 2 * 12 + 9 * 2), abs=0.1)
    assert "not measured here, but scaled from public logs" in estimate.basis


def test_more_cards_shorten_the_wait_and_take_more_disk(folders):
    plan = make_plan("origin", {"arms": "kl_ppo", "seeds": 9})
    one, eight = (estimate_cost(plan, machine(count), folders) for count in (1, 8))
    assert one.gpu_hours == eight.gpu_hours
    assert eight.wall_hours == pytest.approx(one.wall_hours * 2 / 9, abs=0.01)
    assert eight.disk_gb - one.disk_gb == pytest.approx(7 * 0.494 * 2 * 2 * 12, abs=0.1)


def test_a_finished_run_speaks_for_the_arms_that_do_the_same_work(folders):
    finish_a_run(folders.results)  # 8 s a step, 2 s a save, and 5 s for its 20 problems
    ppo = estimate_cost(make_plan("mini", {"arms": "kl_ppo,no_kl"}), machine(0), folders, at_once=1)
    assert ppo.wall_hours * 3600 == pytest.approx(2 * (16 * 8 + 4 * 2 + 9 * 320 * 5 / 20), abs=2)
    assert (ppo.gpu_hours, "Time is measured in this machine's finished runs." in ppo.basis) == (0, True)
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
    assert {estimate.gpu_hours, estimate.wall_hours, estimate.gpu_memory_gb, estimate.disk_gb} == {None}
