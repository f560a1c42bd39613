"""Which verdict each claim gets, and which runs test it at all."""

import fnmatch

import pytest

from klrepro.record.manifest import Source
from klrepro.record.upgrade import STORED_ONLY_IF_SET
from klrepro.results.analysis.study import analyse
from klrepro.results.analysis.verdicts import judge_claims, why_out_of_scope
from klrepro.results.claims.protocol import load_protocol
from klrepro.results.claims.scope import harmless_among
from klrepro.run.plan.runs import make_plan
from klrepro.spec.load import flatten, load_packaged_study, load_recipe
from klrepro.spec.recipe import Effect
from klrepro.tasks.prepare import prepare_data
from klrepro.tasks.problems import digest_of_splits, read_splits
from klrepro.verl.config.sameness import effect_of_verl_key, recipe_differences
from records import expect_run, write_record

H100 = {"name": "NVIDIA H100 80GB HBM3", "memory_gb": 85.5}
FIRST_PROTOCOL = "dc08e481d66361f642758dbf7479fbe0bdcdbce7b4c995701897667d46f4cbaf"
ON_PAPER = "base=paper"
OTHER_VALUES = {"precision": "float32"}  # any other text there stands for the default


def claims_of(results):
    (folder,) = results.iterdir()
    return {claim.id: claim for claim in judge_claims(analyse(folder))}


def write(results, study="paper", arm="kl_ppo", seed=1, scores=(0.36, 0.56), settings="", **changed):
    write_record(results, study, arm, seed, [round(1319 * score) for score in scores], settings=settings, **changed)


def papers_recipe():
    return load_recipe(load_packaged_study("paper"), "kl_ppo", {})


def recipe_keys(recipe):
    return {key for key, _ in flatten(recipe.model_dump())} - {"verl"}


def with_a_change(section, key):
    """Gives the setting a value that it did not have. The copy is not validated."""
    name, _, rest = key.partition(".")
    if rest:
        return section.model_copy(update={name: with_a_change(getattr(section, name), rest)})
    return section.model_copy(update={name: OTHER_VALUES.get(name, "another")})


def write_seeds(results, *arguments, seeds=(1, 2, 3), **changed):
    for seed in seeds:
        write(results, *arguments, seed=seed, **changed)


@pytest.mark.parametrize(
    ("start", "end", "verdict"),
    [
        (0.36, 0.56, "reproduced"),
        (0.36, 0.60, "inconclusive"),
        (0.36, 0.85, "not reproduced"),
        (0.01, 0.56, "not reproduced"),
        (0.40, 0.10, "not reproduced"),
    ],
)
def test_start_and_end_must_both_hold(tmp_path, start, end, verdict):
    write_seeds(tmp_path, scores=(start, 0.56, end))
    claims = claims_of(tmp_path)
    assert claims["accuracy"].verdict == verdict
    assert "lenient" in claims["accuracy"].reason


def test_paper_lists_every_claim_but_origins_and_leaves_those_of_other_studies_untested(tmp_path):
    write_seeds(tmp_path)
    claims = claims_of(tmp_path)
    assert list(claims) == [id for id in load_protocol().claims if id != "origin_accuracy"]
    for id in ("speed", "memory", "collapse"):
        assert claims[id].verdict == "not tested", id


@pytest.mark.parametrize(
    ("changed", "reason"),
    [
        ({"study": "origin"}, "'origin'"),
        ({"model": Source(name="other/model", revision="1")}, "other/model"),
        ({"settings": "verl.algorithm.gamma=0.5"}, "changed: verl"),
        ({"settings": "actor.lr=1e-5", "changes": []}, "changed: actor.lr"),  # by editing a recipe file
        ({"settings": "format_score=0.1", "changes": []}, "changed: format_score"),
        ({"settings": "model.revision=v2", "changes": []}, "changed: model.revision"),
        ({"settings": "model.stop_tokens=[]", "changes": []}, "changed: model.stop_tokens"),
        ({"settings": "data.dev=10", "changes": []}, "changed: data.dev"),
        ({"settings": "verl.algorithm.gamma=0.5", "changes": []}, "changed: verl.algorithm.gamma"),
        ({"settings": "format_score=0.1", "changes": [], "protocol_hash": FIRST_PROTOCOL}, "changed: format_score"),
        ({"prompt": "Answer after ####."}, "prompt was changed"),
        ({"dataset": Source(name="gsm8k", revision="sha256:0")}, "not the protocol's"),
        ({"protocol_hash": "0"}, "under a protocol that"),
        ({"settings": "epochs=2"}, "changed: epochs"),
        ({"settings": "lora.rank=8", "changes": []}, "changed: lora.rank"),
    ],
)
def test_the_right_numbers_from_another_experiment_do_not_pass_for_the_claim(tmp_path, changed, reason):
    write(tmp_path, **changed)
    claim = claims_of(tmp_path)["accuracy"]
    assert claim.verdict == "not tested"
    assert reason in claim.reason
    assert "56.0%" in claim.observed


def test_an_unfinished_run_tests_nothing(tmp_path):
    write(tmp_path, status="unfinished")
    claim = claims_of(tmp_path)["accuracy"]
    assert claim.verdict == "not tested"
    assert "unfinished" in claim.reason


def test_fewer_gpus_test_the_claim_on_accuracy_and_the_verdict_says_so(tmp_path):
    write_seeds(tmp_path, settings="hardware.ranks=4 rollout.memory_share=0.6")
    claims = claims_of(tmp_path)
    assert claims["accuracy"].verdict == "reproduced"
    assert "4 GPUs" in claims["accuracy"].reason
    assert claims["health"].verdict == "not tested"


def test_a_run_on_fewer_gpus_under_an_earlier_protocol_is_still_judged_by_that(tmp_path):
    write_seeds(tmp_path, settings="hardware.ranks=4 model.revision=main", changes=[], protocol_hash=FIRST_PROTOCOL)
    claim = claims_of(tmp_path)["accuracy"]
    assert claim.verdict == "not tested"
    assert "ran on 4" in claim.reason


def test_changes_that_leave_the_maths_alone_still_test_the_claim_and_are_named(tmp_path):
    harmless = {
        "micro_batch": 8,
        "rollout.tensor_parallel": 4,
        "save_every": 3,
        "verl.actor_rollout_ref.actor.fsdp_config.param_offload": True,
        "verl.actor_rollout_ref.actor.use_dynamic_bsz": True,
        "verl.actor_rollout_ref.model.use_fused_kernels": True,
        "verl.actor_rollout_ref.rollout.max_num_seqs": 512,
    }
    settings = " ".join(f"{key}={value}" for key, value in harmless.items())
    write_seeds(tmp_path, settings=f"{settings} rollout.engine=vllm precision=bfloat16 running.max_save_share=1")
    claim = claims_of(tmp_path)["accuracy"]
    assert claim.verdict == "reproduced"
    (caveat,) = claim.caveats
    assert caveat.endswith(f": {', '.join(harmless)}.")
    assert claim.reason.endswith(caveat)


@pytest.mark.quick
def test_every_recipe_key_is_either_part_of_the_claims_or_declared_harmless():
    protocol = load_protocol()
    keys = recipe_keys(papers_recipe())
    in_each_scope = {"model.name", "data.name", "hardware.ranks"}
    assert keys - harmless_among(keys, protocol) == {*protocol.recipe, *in_each_scope, *STORED_ONLY_IF_SET}


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_the_protocol_and_the_recipes_tags_agree_on_what_leaves_the_maths_of_ppo_alone():
    recipe = papers_recipe()
    assert recipe.algorithm == "ppo"
    assert recipe.lora.rank == 0
    keys = recipe_keys(recipe)
    by_tag = {key for key in keys if key not in recipe_differences(recipe, with_a_change(recipe, key), Effect.MATHS)}
    by_protocol = harmless_among(keys, load_protocol())
    assert by_protocol - by_tag == set()
    assert by_tag - by_protocol == {"hardware.ranks", "label"}  # a claim's scope decides on those


def test_the_protocol_calls_no_key_of_verl_harmless_that_changes_the_maths():
    keys = [f"verl.{key}" for key in make_plan("paper").runs[0].verl.flat]
    harmless = harmless_among(keys, load_protocol())
    assert harmless
    assert [key for key in harmless if effect_of_verl_key(key.removeprefix("verl.")) == Effect.MATHS] == []


def test_every_harmless_pattern_names_a_real_key():
    config = make_plan("paper").runs[0].config
    keys = dict(flatten(config.recipe.model_dump() | {"verl": config.verl}))
    assert [pattern for pattern in load_protocol().harmless_changes if not fnmatch.filter(keys, pattern)] == []


def test_the_protocols_problems_are_those_that_paper_prepares(tmp_path, gsm8k_folder):
    prepare_data(make_plan("paper").recipe.data, tmp_path, gsm8k_folder)
    assert load_protocol().problems == f"sha256:{digest_of_splits(read_splits(tmp_path))}"


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [((0.36, 0.56), "inconclusive"), ((0.36, 0.85), "inconclusive"), ((0.14, 0.56), "not reproduced")],
)
def test_with_too_few_seeds_only_the_start_can_decide(tmp_path, scores, verdict):
    write_seeds(tmp_path, seeds=(1, 2), scores=scores)
    claim = claims_of(tmp_path)["accuracy"]
    assert claim.verdict == verdict
    asks_for_more_seeds = "takes 3 seeds" in claim.reason
    assert asks_for_more_seeds == (verdict == "inconclusive")


def test_a_run_is_judged_by_the_protocol_that_it_ran_under_and_several_must_agree(tmp_path):
    write(tmp_path, protocol_hash=FIRST_PROTOCOL)
    assert claims_of(tmp_path)["accuracy"].verdict == "reproduced"  # that one asked for no more seeds
    write(tmp_path, seed=2, started="2027-01-01T00:00:00+00:00")
    assert "several protocols" in claims_of(tmp_path)["accuracy"].reason
    write(tmp_path, seed=3, started="2027-01-01T00:00:00+00:00")
    assert claims_of(tmp_path)["accuracy"].verdict == "reproduced"


def test_a_verdict_names_the_run_that_was_rolled_back(tmp_path):
    write_seeds(tmp_path, seeds=(1, 3))
    write(tmp_path, seed=2, events=[(1, "rollback", {"to_step": 0, "lr": 1e-7})])
    claim = claims_of(tmp_path)["accuracy"]
    assert claim.verdict == "reproduced"
    (caveat,) = claim.caveats
    assert "Seed 2 of kl_ppo" in caveat
    assert "1e-07" in caveat
    assert claim.reason.endswith(caveat)


def test_no_verdict_is_given_while_a_seed_is_to_come(tmp_path):
    write(tmp_path)
    expect_run(tmp_path / "paper", "kl_ppo", 2)
    claim = claims_of(tmp_path)["accuracy"]
    assert claim.verdict == "not tested"
    assert "Seed 2 of kl_ppo" in claim.reason


def test_a_stopped_run_counts_at_its_last_evaluated_epoch(tmp_path):
    write(tmp_path, scores=(0.36, 0.5, 0.56))
    write(tmp_path, seed=2, scores=(0.36, 0.1), status="stopped", epochs=2, events=[(2, "stopped", {})])
    assert analyse(tmp_path / "paper").arms["kl_ppo"].epochs[2].strict == pytest.approx(0.33, abs=0.001)
    assert claims_of(tmp_path)["accuracy"].verdict == "inconclusive"


@pytest.mark.parametrize(("end", "verdict"), [(0.567, "reproduced"), (0.53, "inconclusive"), (0.4, "not reproduced")])
def test_origin_judges_only_the_baselines_final_score(tmp_path, end, verdict):
    write_seeds(tmp_path, "origin", "verl_baseline", scores=(0.001, end))
    write(tmp_path, "origin")
    claims = claims_of(tmp_path)
    assert claims["origin_accuracy"].verdict == verdict
    assert claims["accuracy"].verdict == "not tested"


@pytest.mark.parametrize(
    ("dev", "events", "collapsed"),
    [
        ((5, 8, 2), [], True),
        ((8, 1, 8), [], True),
        ((5, 8, 4), [], False),
        ((0, 0, 0), [], False),
        ((5, 6, 7), [(2, "export", {"finite": False})], True),
    ],
)
def test_collapse_is_read_from_dev_and_the_weights(tmp_path, dev, events, collapsed):
    write_record(tmp_path, strict=(9, 0, 0), dev=dev, events=events)
    assert analyse(tmp_path / "mini").runs[0].has_collapsed(load_protocol().collapse_rule) == collapsed


def write_collapses(results, with_kl, without_kl, seeds, suffix=""):
    for arm, count in (("kl_ppo", with_kl), ("no_kl", without_kl)):
        for seed in range(seeds):
            dev = (99, 0) if seed < count else (99, 99)
            write(results, "collapse", arm + suffix, seed, settings=ON_PAPER, dev=dev)


@pytest.mark.parametrize(
    ("with_kl", "without_kl", "seeds", "verdict"),
    [(2, 7, 10, "reproduced"), (0, 0, 10, "inconclusive"), (0, 4, 4, "inconclusive"), (4, 4, 10, "not reproduced")],
)
def test_the_collapse_verdict_follows_the_ratio_of_the_rates(tmp_path, with_kl, without_kl, seeds, verdict):
    write_collapses(tmp_path, with_kl, without_kl, seeds)
    assert claims_of(tmp_path)["collapse"].verdict == verdict


def test_a_raised_rate_is_observed_and_tests_nothing(tmp_path):
    write_collapses(tmp_path, 1, 3, 3, "_lr_x10")
    claim = claims_of(tmp_path)["collapse"]
    assert claim.verdict == "not tested"
    assert "1e-05" in claim.observed
    assert "3 of 3 runs collapsed without KL" in claim.observed
    assert "1 of 3 with" in claim.observed


@pytest.mark.parametrize(
    ("idle", "swing", "verdict"),
    [
        ([0.29, 0.3, 0.31], [2, 2.1, 2], "reproduced"),
        ([0.05, 0.06, 0.05], [0.5, 0.51, 0.5], "not reproduced"),
        ([0.3, 0.3], [2, 2], "inconclusive"),
    ],
)
def test_the_overlap_verdicts_follow_the_idle_share_and_the_variance_of_kl(tmp_path, idle, swing, verdict):
    for seed, (share, factor) in enumerate(zip(idle, swing, strict=True)):
        for arm, size in (("overlap_0.1", 1), ("overlap_0.4", 1), ("overlap_0.8", factor)):

            def metrics(step, size=size, share=share):
                return {"gpu/idle_share": share, "actor/reward_kl_penalty": 0.1 * step + 0.01 * size * (step % 2)}

            write(tmp_path, "overlap", arm, seed, [0.5] * 4, ON_PAPER, metrics=metrics)
    claims = claims_of(tmp_path)
    assert claims["overlap_idle"].verdict == verdict
    assert claims["overlap_variance"].verdict == verdict


@pytest.mark.parametrize(
    ("metrics", "changed", "verdict"),
    [
        ({}, {}, "reproduced"),
        ({"actor/reward_kl_penalty": 0.02}, {}, "not reproduced"),
        ({"actor/ppo_kl": -0.02}, {}, "not reproduced"),
        ({"timing_s/update_actor": 30}, {}, "not reproduced"),
        ({"timing_s/update_actor": 30}, {"gpu": H100}, "inconclusive"),
        ({}, {"events": [(1, "rollback", {"to_step": 0, "lr": 1e-7})]}, "inconclusive"),
    ],
)
def test_health_needs_every_reading_within_its_limit_in_good_runs(tmp_path, metrics, changed, verdict):
    write_seeds(tmp_path, scores=[0.5] * 7, metrics=lambda step: metrics, **changed)
    assert claims_of(tmp_path)["health"].verdict == verdict


@pytest.mark.parametrize(
    "id", ["accuracy", "origin_accuracy", "collapse", "overlap_idle", "overlap_variance", "health"]
)
def test_the_recipes_as_shipped_are_in_each_claims_scope(tmp_path, id):
    scope = getattr(load_protocol(), id).scope
    for arm in scope.arms:
        write_record(tmp_path, scope.study, arm, settings=f"base={scope.base}" if scope.base else "")
    (folder,) = tmp_path.iterdir()
    assert why_out_of_scope(analyse(folder), scope) is None
