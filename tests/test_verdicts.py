import numpy as np
import pytest

from klrepro.analysis.intervals import accuracy_interval
from klrepro.analysis.protocol import load_protocol
from klrepro.analysis.results import read_runs
from klrepro.analysis.verdicts import judge_claims
from klrepro.record.manifest import Source
from records import write_record


def accuracy_claim(results, start, end, study="paper", epochs=20, **changed):
    strict = [round(1319 * score) for score in [start] * epochs + [end]]
    write_record(results, study, strict=strict, problems=1319, **changed)
    claims = judge_claims(read_runs(results / study), load_protocol())
    assert [claim.id for claim in claims] == list(load_protocol().claims)
    return claims[0]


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
    assert accuracy_claim(tmp_path, start, end).verdict == verdict


@pytest.mark.parametrize(
    ("changed", "reason"),
    [
        ({"study": "origin"}, "This is the study 'origin'"),
        ({"model": Source(name="other/model", revision="1")}, "other/model"),
        ({"changes": ["actor.lr"]}, "changed: actor.lr"),
        ({"epochs": 2}, "needs 20 epochs"),
        ({"arm": "grpo"}, "kl_ppo was not run"),
        ({"status": "unfinished"}, "unfinished"),
    ],
)
def test_the_right_numbers_from_another_experiment_do_not_pass_for_the_claim(tmp_path, changed, reason):
    claim = accuracy_claim(tmp_path, 0.36, 0.56, **changed)
    assert claim.verdict == "not tested"
    assert reason in claim.reason


def test_seeds_that_agree_do_not_narrow_the_interval_below_wilsons():
    assert accuracy_interval([0.5], 100, 0.95) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert accuracy_interval([0.5] * 20, 100, 0.95) == pytest.approx((0.4038, 0.5962), abs=1e-4)


@pytest.mark.parametrize("seed_spread", [0.0, 0.3, 1.0])
def test_the_interval_covers_the_truth(seed_spread):
    """Problems and seeds both vary, symmetrically on the logit scale, so the true accuracy is a half."""
    rng, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        logits = rng.normal(0, 2, (1, 200)) + rng.normal(0, seed_spread, (3, 1))
        right = rng.random((3, 200)) < 1 / (1 + np.exp(-logits))
        low, high = accuracy_interval(right.mean(axis=1).tolist(), 200, 0.95)
        covered += low <= 0.5 <= high
    assert covered >= 935
