"""The leaderboard, on constructed records of a small benchmark and on the reference study of the algorithms."""

import functools
import json
import shutil
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
from typer.testing import CliRunner

from klrepro.cli import app
from klrepro.record.archive import opened, write_archive
from klrepro.record.evaluations import SAMPLED, START, Note, StoredEvaluation, export_name, further_name
from klrepro.record.manifest import Source
from klrepro.record.store import RunRecord
from klrepro.record.study_folder import list_records, show_test
from klrepro.spec.load import parse_settings
from klrepro.tasks.prepare import load_splits, study_splits
from klrepro.tasks.problems import digest_of_splits
from klrepro.tools.leaderboard import entries
from klrepro.tools.leaderboard.ranking import describe_leaderboard, make_leaderboard
from klrepro.tools.leaderboard.rules import BenchmarkRules
from klrepro.util.errors import InputError
from klrepro.util.files import read_json
from klrepro.util.paths import REFERENCE_RESULTS
from klrepro.verl.config.method import task_changes
from klrepro.verl.config.run import Run
from klrepro.verl.metrics import SAMPLES
from records import answers_with, expect_run, planned_run, problems_of, write_record

SETTINGS = "data.train=64 data.dev=4 data.test=100 epochs=1 eval_every=null verl.actor_rollout_ref.rollout.n=5"
SEEDS = (1, 2, 3)
DRAWN = 320
REFERENCE = Path("reference")
MINE = Path("mine")
STUDY = MINE / "controls"


@functools.cache
def rules():
    """The study `controls` stands for the benchmark. Like that, it has arms with other rewards."""
    return BenchmarkRules.of("controls", parse_settings(SETTINGS.split()))


@pytest.fixture(autouse=True)
def reference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(entries, "REFERENCE_RESULTS", REFERENCE)
    write_arm(REFERENCE, "true_reward", 50)


def write_run(results, arm, seed, right=50, *, study="controls", settings="", drawn=DRAWN, **changed):
    settings = f"{SETTINGS} {settings}"
    recipe = planned_run(study, arm, settings, seed).recipe
    sources = {
        "model": Source(name=recipe.model.name, revision="main"),
        "dataset": Source(name="generated", revision=digest_of(recipe.data.model_dump_json())),
    }
    metrics = lambda step: {SAMPLES: drawn}  # noqa: E731
    return write_record(results, study, arm, seed, (10, right), settings=settings, metrics=metrics, **sources | changed)


@functools.cache
def digest_of(data):
    return f"sha256:{digest_of_splits(study_splits(rules().recipe.data.model_validate_json(data)))}"


def write_arm(results, arm, right=50, seeds=SEEDS, **changed):
    return [write_run(results, arm, seed, right + seed - 2, **changed) for seed in seeds]


def board_of(*folders):
    return make_leaderboard(list(map(Path, folders)), rules())


def reasons_in(folder=STUDY):
    (refused,) = board_of(folder).refused
    return " ".join(refused.reasons)


def command(monkeypatch, *arguments):
    small = rules()
    with monkeypatch.context() as patch:
        patch.setattr(BenchmarkRules, "of", lambda: small)
        return CliRunner().invoke(app, ["leaderboard", *map(str, arguments)])


def rewrite_manifest(record, **changed):
    record.write_manifest(record.read_manifest().model_copy(update=changed))


def test_entries_stand_best_first_with_the_mean_of_their_last_scores():
    write_arm(MINE, "true_reward", 80)
    board = board_of(STUDY)
    assert [entry.name for entry in board.entries] == ["mine/controls/true_reward", "true_reward"]
    assert [entry.yours for entry in board.entries] == [True, False]
    assert [entry.score for entry in board.entries] == pytest.approx([0.8, 0.5])
    assert board.entries[0].by_seed == [0.79, 0.8, 0.81]
    assert [entry.places for entry in board.entries] == [(1, 1), (2, 2)]
    assert board.untrained.score == 0.1
    assert board.benchmark.samples == DRAWN
    assert board.ok


def test_an_entry_between_two_that_are_apart_shares_a_group_with_each():
    write_arm(Path("a"), "true_reward", 54)
    write_arm(Path("b"), "true_reward", 58)
    board = board_of("a", "b")
    best, middle, worst = (entry.name for entry in board.entries)
    assert [entry.places for entry in board.entries] == [(1, 2), (1, 3), (2, 3)]
    assert [entry.not_apart_from for entry in board.entries] == [[middle], [best, worst], [middle]]
    groups = [line.strip() for line in describe_leaderboard(board).splitlines() if "~" in line]
    assert groups == [f"{best} ~ {middle}", f"{middle} ~ {worst}"]


def test_a_difference_that_only_an_uncorrected_test_finds_is_not_clear():
    write_arm(Path("a"), "true_reward", 54)
    assert board_of("a").entries[0].places == (1, 1)
    write_arm(Path("b"), "true_reward", 52)
    assert board_of("a", "b").entries[0].places == (1, 3)


def test_the_same_runs_count_once_also_in_a_copy_and_an_archive():
    write_arm(MINE, "true_reward", 80)
    write_archive(STUDY, [path for path in STUDY.rglob("*") if path.is_file()], MINE / "packed", None)
    shutil.copytree(REFERENCE / "controls", MINE / "copy")
    board = board_of(MINE / "packed", STUDY, MINE, REFERENCE / "controls", ".")
    assert [entry.name for entry in board.entries] == ["mine/packed/true_reward", "true_reward"]
    assert board.refused == []


def test_two_arms_of_one_name_differ_also_from_inside_the_study(monkeypatch):
    write_arm(MINE, "true_reward", 80)
    monkeypatch.setattr(entries, "REFERENCE_RESULTS", REFERENCE.absolute())
    monkeypatch.chdir(STUDY)
    assert [entry.name for entry in board_of(".").entries] == ["./true_reward", "true_reward"]


def test_without_a_folder_the_users_copy_is_shown_and_cannot_fail():
    write_arm(Path("results"), "true_reward", 80)
    write_arm(Path("results"), "grpo_true_reward", seeds=[1])
    board = board_of()
    assert [entry.yours for entry in board.entries] == [True, False]
    assert [refused.arm for refused in board.refused] == ["grpo_true_reward"]
    assert board.ok


def test_an_own_study_over_the_benchmark_is_an_entry_and_its_label_stays_text():
    label = "[bold]rank[/bold] ${x}"
    Path("own.yaml").write_text(
        f"purpose: p\nbase: mini\nseeds: 3\nvariants:\n  idea: {{arm: rloo, recipe: {{label: '{label}'}}}}"
    )
    write_arm(MINE, "idea", study=str(Path("own.yaml").absolute()), settings="actor.lr=3e-4", base="controls")
    board = board_of(MINE)
    assert board.entries[1].label == label
    assert label in describe_leaderboard(board)


def changes_by(settings):
    posing = Run("posing", 1, rules().recipe, [], {})
    run = planned_run("mini", "grpo", f"{SETTINGS} {settings}", 1)
    return [(change.key, change.value, change.posed) for change in task_changes(run.config, posing)]


@pytest.mark.parametrize(
    ("key", "value", "posed"),
    [
        ("model.stop_tokens", ["x"], ["<|endoftext|>", "<|im_end|>"]),
        ("model.chat_template_arguments.enable_thinking", False, None),
        ("data.system", "Hint", None),
        ("data.shots", 1, 0),
        ("data.test", 50, 100),
        ("data.grader", "text", "number"),
        ("rollout.max_response_tokens", 64, 32),
        ("reward", "lenient", "strict"),
        ("format_score", 0.1, 0.0),
        ("verl.data.max_response_length", 64, 32),
        ("verl.data.seed", 7, 1),
        ("verl.actor_rollout_ref.rollout.seed", 7, 1000),
        ("verl.actor_rollout_ref.actor.fsdp_config.seed", 7, 1),
        ("verl.actor_rollout_ref.rollout.val_kwargs.temperature", 0.5, 0),
        ("verl.actor_rollout_ref.model.custom_chat_template", "text", None),
        ("verl.reward.custom_reward_function.name", "reward_with_format", "strict_reward"),
    ],
)
def test_a_change_of_the_task_is_named_with_both_values(key, value, posed):
    given = value if isinstance(value, str) else json.dumps(value)
    assert changes_by(f"{key}={given}") == [(key, value, posed)]


@pytest.mark.parametrize(
    "key",
    [
        "actor_rollout_ref.model.lora_adapter_path",
        "critic.model.lora_adapter_path",
        "data.custom_cls.path",
        "trainer.v1.sampler.custom_sampler.path",
        "skip.rollout_tq.dump_dir",
    ],
)
def test_weights_and_samples_from_elsewhere_change_the_task(key):
    posing = Run("posing", 1, rules().recipe, [], {})
    config = posing.with_verl_settings(posing.recipe.verl | {key: "elsewhere"}).config
    assert [change.key for change in task_changes(config, posing)] == [f"verl.{key}"]


def test_the_method_is_free_and_so_is_restating_the_task():
    method = "actor.lr=1e-3 kl.coef=0.1 lora.rank=4 batch_size=32 epochs=2 data.max_prompt_tokens=80"
    method += " verl.actor_rollout_ref.actor.clip_ratio_high=0.3 verl.actor_rollout_ref.rollout.temperature=0.8"
    assert changes_by(f"{method} verl.data.max_response_length=32") == []


def test_a_refused_entry_gives_exit_1_and_the_table_is_still_printed(monkeypatch):
    write_arm(MINE, "true_reward", 90, settings="data.system=Hint")
    done = command(monkeypatch, STUDY)
    assert done.exit_code == 1
    assert "50.0%" in done.stdout
    assert "90.0%" not in done.stdout
    assert "data.system is 'Hint'" in done.stdout
    printed = json.loads(command(monkeypatch, STUDY, "--json").stdout)
    assert not printed["ok"]
    assert [entry["score"] for entry in printed["entries"]] == [0.5]


def test_the_packaged_control_is_listed_and_fails_nothing(monkeypatch):
    write_arm(REFERENCE, "random_reward")
    write_arm(MINE, "random_reward")
    done = command(monkeypatch, STUDY, "--json")
    assert done.exit_code == 0
    refused = json.loads(done.stdout)["refused"]
    assert [entry["name"] for entry in refused] == ["random_reward", "mine/controls/random_reward"]
    assert "'random'" in refused[0]["reasons"][0]


def test_the_controls_name_excuses_no_arm_of_an_own_study():
    write_arm(MINE, "random_reward", study_file="controls.yaml")
    assert not board_of(STUDY).ok


@pytest.mark.parametrize("source", ["model", "dataset"])
def test_another_commit_or_digest_is_refused(source):
    name = {"model": "mini", "dataset": "generated"}[source]
    write_arm(MINE, "true_reward", **{source: Source(name=name, revision="another")})
    assert "'another'" in reasons_in()


@pytest.mark.parametrize(
    ("seeds", "named"), [((1, 2), "1 and 2,"), ((1, 2, 3, 4), "1, 2, 3 and 4,"), ((1, 2, 7), "1, 2 and 7,")]
)
def test_other_seeds_are_refused(seeds, named):
    write_arm(MINE, "true_reward", seeds=seeds)
    assert named in reasons_in()


def test_a_seed_that_has_not_begun_refuses_only_its_own_arm():
    write_arm(MINE, "true_reward")
    write_arm(MINE, "grpo_true_reward", seeds=(1, 2))
    expect_run(STUDY, "grpo_true_reward", 3)
    assert "Seed 3" in reasons_in()
    assert len(board_of(STUDY).entries) == 2


@pytest.mark.parametrize(("status", "events"), [("unfinished", []), ("stopped", [(2, "stopped", {})])])
def test_a_seed_that_did_not_complete_is_refused(status, events):
    write_arm(MINE, "true_reward", seeds=(1, 2))
    write_run(MINE, "true_reward", 3, status=status, events=events)
    assert f"Seed 3 is {status}" in reasons_in()


@pytest.mark.parametrize("drawn", [DRAWN - 5, DRAWN + 5])
def test_one_seed_with_other_samples_is_refused(drawn):
    write_arm(MINE, "true_reward", seeds=(1, 2))
    write_run(MINE, "true_reward", 3, drawn=drawn)
    assert f"Seed 3 drew {drawn}" in reasons_in()
    assert str(DRAWN) in reasons_in()


def test_the_samples_of_an_abandoned_step_count():
    record, *_ = write_arm(MINE, "true_reward")
    metrics = record.folder / "metrics.jsonl"
    abandoned = json.loads(metrics.read_text()) | {"abandoned": True}
    metrics.write_text(json.dumps(abandoned) + "\n" + metrics.read_text())
    rewrite_manifest(record, files=record.checksums())
    assert f"Seed 1 drew {2 * DRAWN}" in reasons_in()


def test_edited_answers_are_refused_also_with_new_checksums():
    shutil.copytree(REFERENCE / "controls", STUDY)
    record = RunRecord(STUDY / "true_reward/seed-1")
    record.write_answers("test", 1, answers_with(problems_of("generated", "test", 100), 100))
    assert "checksum" in reasons_in()
    rewrite_manifest(record, files=record.checksums())
    assert "test-1.jsonl.gz" in reasons_in()
    assert not board_of(STUDY).ok


def test_a_damaged_manifest_refuses_its_study():
    record, *_ = write_arm(MINE, "true_reward")
    (record.folder / "manifest.json").write_text("{")
    assert "manifest.json" in reasons_in()


def test_hidden_test_scores_stay_hidden_until_they_are_shown(monkeypatch):
    write_arm(MINE, "true_reward", 77, settings="running.hide_test=true")
    assert "--show-test" in reasons_in()
    assert "0.77" not in command(monkeypatch, STUDY, "--json").stdout
    show_test(STUDY)
    assert board_of(STUDY).entries[0].score == pytest.approx(0.77)


def test_the_second_test_set_is_scored_from_its_answers():
    with_transfer = BenchmarkRules.of("controls", parse_settings([*SETTINGS.split(), "running.transfer=smallest_hard"]))
    problems = [(problem.id, problem.gold) for problem in load_splits("smallest_hard")["test"][:100]]
    for seed, right in zip(SEEDS, (20, 30, 70), strict=True):
        manifest = RunRecord(REFERENCE / f"controls/true_reward/seed-{seed}").read_manifest()
        note = Note(of=manifest.run_id, epoch=1, shots=0, engine="torch", task="smallest_hard")
        name = further_name("smallest_hard", export_name(manifest.arm, seed))
        StoredEvaluation(REFERENCE / "controls", name).write(note, answers_with(problems, right))
    assert make_leaderboard([], with_transfer).entries[0].transfer == pytest.approx(0.4)


def test_skill_pins_its_model_and_only_its_control_is_no_entry():
    skill = BenchmarkRules.of()
    manifest = RunRecord(REFERENCE / "controls/true_reward/seed-1").read_manifest()
    of_arms = [manifest.model_copy(update={"study": "skill", "arm": arm}) for arm in skill.recipes]
    assert len(skill.model_revision) == 40
    assert skill.samples == 1024
    assert {each.arm for each in of_arms if skill.is_packaged_non_entry(each)} == {"random_reward"}


def write_sampled(name, of, epoch, right):
    """Four answers to each problem, of which the first is right for `right` problems."""
    problems = problems_of("generated", "test", 100)
    answers = answers_with(problems, right) + 3 * answers_with(problems, 0)
    note = Note(of=of, epoch=epoch, shots=0, engine="torch", samples=4, temperature=1.0)
    StoredEvaluation(REFERENCE / "controls", further_name(SAMPLED, name)).write(note, answers)


def test_pass_at_k_is_shown_once_every_seed_has_it():
    manifests = [RunRecord(REFERENCE / f"controls/true_reward/seed-{seed}").read_manifest() for seed in SEEDS]
    write_sampled(START, manifests[0].start_id, 0, 30)
    for manifest, right in zip(manifests, (60, 70, 95), strict=True):
        assert board_of().entries[0].pass_at_k is None
        write_sampled(export_name(manifest.arm, manifest.seed), manifest.run_id, 1, right)
    board = board_of()
    assert board.entries[0].pass_at_k == pytest.approx(0.75)
    assert board.untrained.pass_at_k == pytest.approx(0.3)
    assert "75.0%" in describe_leaderboard(board)


def test_times_name_their_machines_and_native_arithmetic_does_not_replicate_to_the_bit():
    hardware = {"device": "cpu", "gpus": [], "ranks": 1, "cores": 64, "processor": "another"}
    write_arm(MINE, "true_reward", 80, settings="arithmetic=native", hardware=hardware)
    board = board_of(STUDY)
    assert board.entries[0].machines == ["64 cores of another"]
    assert "native" in board.entries[0].cannot_repeat
    assert "[2] 2 cores of a processor" in describe_leaderboard(board)


def test_another_study_is_bad_input_by_name_and_a_note_in_a_folder():
    write_arm(MINE, "grpo", study="mini", seeds=[1])
    with pytest.raises(InputError, match="base: controls"):
        board_of(MINE / "mini")
    assert "mine/mini" in board_of(MINE).notes[0]


@pytest.mark.parametrize("name", ["nowhere", "empty", "text.zip"])
def test_what_is_no_study_is_bad_input(name):
    Path("empty").mkdir()
    Path("text.zip").write_text("text")
    with pytest.raises(InputError, match=name):
        board_of(name)


def test_an_install_without_the_reference_says_so():
    shutil.move(REFERENCE, MINE)
    assert "results/reference/controls" in board_of(STUDY).notes[0]
    with pytest.raises(InputError, match="results/reference/controls"):
        board_of()


def test_real_records_get_their_summarys_scores_and_dapos_refills_are_counted(monkeypatch):
    monkeypatch.setattr(entries, "REFERENCE_RESULTS", REFERENCE_RESULTS)
    summary = read_json(REFERENCE_RESULTS / "algorithms/summary.json")
    by_grpo = BenchmarkRules.of("algorithms", {"arms": "grpo,dapo"})
    with opened(REFERENCE_RESULTS / "algorithms") as folder:
        tiny_model = list_records(folder)[0].read_manifest().model
    board = make_leaderboard([], replace(by_grpo, model_revision=tiny_model.revision))
    finals = {arm["arm"]: arm["epochs"][-1] for arm in summary["arms"]}
    assert [entry.arm for entry in board.entries] == ["grpo", "grpo_no_kl", "rloo", "dr_grpo"]
    for entry in board.entries:
        assert entry.score == pytest.approx(finals[entry.arm]["strict"])
        assert entry.score == pytest.approx(fmean(entry.by_seed))
        assert entry.interval == pytest.approx(finals[entry.arm]["strict_interval"])
        assert 1 < entry.minutes < 3
        assert entry.cannot_repeat is None
    assert {refused.arm for refused in board.refused} == {"kl_ppo", "reinforce_pp", "dapo"}
    assert "8,960" in board.refused[-1].reasons[0]
