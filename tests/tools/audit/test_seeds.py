"""Two arms of logs: what may count as a seed, and the statistics over seeds."""

import json

import pytest
from scipy import stats

from klrepro.results.claims.protocol import load_protocol
from klrepro.tools.audit.arms import describe_arms
from klrepro.tools.audit.command import audit_arms
from klrepro.util.errors import InputError
from logs import ACCURACY, config, step

A = [0.5, 0.6, 0.7]
B = [0.1, 0.62, 0.75]


def write_log(path, seed, steps=2, **actor):
    lines = [step(number, actor__ppo_kl=0.001, **{ACCURACY: (seed + number) / 20}) for number in range(1, steps + 1)]
    path.write_text(config(seed=seed, actor={"clip_ratio": 0.2} | actor) + "".join(lines))
    return path


def write_arm(folder, ends, seeds=(None, None, None), **algorithm):
    """Each run starts at 0.4, has its end at step 1, and trains one step further."""
    folder.mkdir()
    for number, (end, seed) in enumerate(zip(ends, seeds, strict=True)):
        steps = step(0, **{ACCURACY: 0.4}) + step(1, critic__kl=0.01, **{ACCURACY: end}) + step(2, critic__kl=number)
        (folder / f"{number}.log").write_text(config(seed=seed, **algorithm) + steps)
    return folder


def compare(a, b, step=None):
    return audit_arms(a, b, load_protocol(), step=step)


def arms_of_lengths(folder, a, b):
    logs = [write_log(folder / f"{seed}.log", seed, steps) for seed, steps in enumerate([*a, *b])]
    return logs[: len(a)], logs[len(a) :]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("a", "b", "compared", "left_out"),
    [
        ([9, 9, 9], [9, 9, 2], 9, [2]),
        ([9, 6], [9, 2], 9, [6, 2]),
        ([9, 5, 5], [9, 5, 5], 5, []),
        ([9, 9], [3, 3], 3, []),
    ],
)
def test_the_usual_step_is_the_last_that_half_of_each_arm_has(tmp_path, a, b, compared, left_out):
    found = compare(*arms_of_lengths(tmp_path, a, b))
    assert found["step"] == compared
    assert [run["last_validated"] for side in "ab" for run in found[side]["left_out"]] == left_out
    assert found["last_step_of_all"] == min(a + b)
    assert "step 9" in describe_arms(found)


@pytest.mark.quick
def test_a_run_that_is_left_out_is_named_and_not_counted(tmp_path):
    a, b = arms_of_lengths(tmp_path, [4, 4], [4, 4, 2])
    b[2].write_text(step(1, critic__kl=0.1, **{ACCURACY: 0.5}) + step(2, critic__kl=0.1, **{ACCURACY: 0.0}))
    found = compare(a, b)
    assert found["b"]["scores"] == [0.3, 0.35]
    assert found["b"]["collapsed"] == 0
    assert found["b"]["left_out"] == [{"run": str(b[2]), "last_validated": 2, "collapsed": True}]
    assert str(b[2]) in describe_arms(found)
    assert compare(a, b, step=2)["b"]["collapsed"] == 1


@pytest.mark.quick
def test_a_run_that_ended_before_any_score_is_left_out(tmp_path):
    a, b = arms_of_lengths(tmp_path, [4], [4, 1])
    b[1].write_text(step(1, critic__kl=0.1))
    found = compare(a, b)
    assert found["step"] == 4
    assert found["b"]["left_out"][0]["last_validated"] is None
    assert found["last_step_of_all"] is None


@pytest.mark.quick
@pytest.mark.parametrize(("length", "listed"), [(3, "1, 2, 3"), (12, "1, 2, 3, ..., 12")])
def test_a_step_that_an_arm_lacks_is_refused_with_those_that_both_have(tmp_path, length, listed):
    with pytest.raises(InputError) as refusal:
        compare(*arms_of_lengths(tmp_path, [15], [length]), step=15)
    assert str(refusal.value).endswith(f": {listed}.")


@pytest.mark.quick
def test_arms_with_the_same_seeds_are_paired_by_seed(tmp_path):
    found = compare([write_arm(tmp_path / "a", A, [1, 2, 3])], [write_arm(tmp_path / "b", B[::-1], [3, 2, 1])])
    expected = stats.ttest_rel(B, A)
    assert found["paired"]
    assert found["p"] == pytest.approx(expected.pvalue)
    assert found["interval"] == pytest.approx(tuple(expected.confidence_interval()))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("seeds_of_a", "seeds_of_b"), [([None] * 3, [None] * 3), ([1, 2, 3], [1, 2, 4]), ([1, 1, 2], [1, 1, 2])]
)
def test_other_arms_get_welchs_test(tmp_path, seeds_of_a, seeds_of_b):
    found = compare([write_arm(tmp_path / "a", A, seeds_of_a)], [write_arm(tmp_path / "b", B, seeds_of_b)])
    expected = stats.ttest_ind(B, A, equal_var=False)
    assert not found["paired"]
    assert found["p"] == pytest.approx(expected.pvalue)
    assert found["interval"] == pytest.approx(tuple(expected.confidence_interval()))


@pytest.mark.quick
def test_collapses_are_counted_up_to_the_last_validation(tmp_path):
    found = compare([write_arm(tmp_path / "a", A)], [write_arm(tmp_path / "b", B)])
    assert found["step"] == 1
    assert found["a"]["collapsed"] == 0
    assert found["b"]["collapsed"] == 1


@pytest.mark.quick
def test_a_log_that_is_given_twice_is_no_further_seed(tmp_path):
    a = write_arm(tmp_path / "a", A)
    with pytest.raises(InputError, match="same run"):
        compare([a, a / "0.log"], [write_arm(tmp_path / "b", B)])


@pytest.mark.quick
def test_a_run_of_another_algorithm_is_no_seed(tmp_path):
    a = write_arm(tmp_path / "a", A)
    b = write_arm(tmp_path / "b", B, adv_estimator="grpo")
    with pytest.raises(InputError, match=r"algorithm.*PPO.*GRPO"):
        compare([a, b / "0.log"], [b / "1.log"])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("second", "cause"), [({"seed": 2, "clip_ratio": 0.5}, r"clip_ratio.*0\.2"), ({"seed": 1, "steps": 3}, "same run")]
)
def test_another_recipe_or_a_later_copy_is_no_seed(tmp_path, second, cause):
    arm = [write_log(tmp_path / "a.log", 1), write_log(tmp_path / "b.log", **second)]
    with pytest.raises(InputError, match=cause):
        compare(arm, [write_log(tmp_path / "c.log", 3)])


@pytest.mark.quick
@pytest.mark.parametrize("key", ["ppo_micro_batch_size_per_gpu", "use_dynamic_bsz", "data_loader_seed", "cache_dir"])
def test_seeds_may_differ_in_what_leaves_the_maths_alone(tmp_path, key):
    arm = [write_log(tmp_path / f"{seed}.log", seed, **{key: seed}) for seed in (1, 2)]
    assert compare(arm, [write_log(tmp_path / "c.log", 3)])["a"]["scores"] == [0.15, 0.2]


def test_the_command_compares_logs_or_folders_of_them(workspace):
    write_arm(workspace.folder / "a", A)
    write_arm(workspace.folder / "b", [0.6, 0.7, 0.8])
    logs = [f"a/{number}.log" for number in range(3)]
    assert "+10.0 (-12.7 to +32.7)" in workspace.klrepro("audit", *logs, "--versus", "b").stdout
    assert json.loads(workspace.klrepro("audit", "a", "--versus", "b", "--json").stdout)["a"]["runs"] == logs
    assert workspace.klrepro("audit", *logs).returncode == 2
    assert json.loads(workspace.klrepro("audit", "a", "--versus", "b", "--step", 0, "--json").stdout)["step"] == 0
    assert workspace.klrepro("audit", logs[0], "--step", 1).returncode == 2
