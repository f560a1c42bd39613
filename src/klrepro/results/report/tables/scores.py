"""Tables of test scores and verdicts."""

from collections.abc import Iterator
from statistics import fmean

import numpy as np

from klrepro.record.scores import SCORES, Score
from klrepro.results.analysis.arms import ArmEpoch, ArmResult, Gain
from klrepro.results.analysis.outside import Baseline
from klrepro.results.analysis.rescoring import RescoredEpochs
from klrepro.results.analysis.runs import RunResult
from klrepro.results.analysis.study import Study
from klrepro.results.analysis.summary import RunSummary
from klrepro.results.report.parts import Count, Table
from klrepro.results.report.phrases import phrase
from klrepro.results.report.results import (
    Results,
    Rows,
    by_arm,
    interval_of,
    mean_change,
    mean_pass_at,
    share_of,
    start_scores,
)
from klrepro.results.statistics import accuracy_interval
from klrepro.util.wording import number, percent, points

_BEFORE_TRAINING = "before training"
_EXAMPLE_CHARACTERS = 600


def verdicts(results: Results) -> Table:
    rows = []
    for claim in results.claims:
        why = f"{claim.reason} Seen here: {claim.observed}" if claim.observed else claim.reason
        rows.append([results.study.protocol.claims[claim.id], claim.verdict, why])
    return Table(["Claim", "Verdict", "Why"], rows, prose_columns=[2])


def accuracy(results: Results) -> Table:
    header = ["Arm", "Seeds", "Strict before", "Strict after", "Lenient before", "Lenient after", "Samples"]
    rows = []
    for arm in results.summary.arms:
        row = [arm.arm, str(len(arm.seeds))]
        for score in SCORES:
            row += [score_cell(arm.epochs[0], score), score_cell(arm.epochs[-1], score)]
        rows.append([*row, f"{arm.epochs[-1].samples:,.0f}"])
    return Table(header, rows)


def end_of_stable_phase(results: Results) -> Table:
    rows = []
    for arm in results.summary.arms:
        if arm.end_of_stable_epoch:
            end = arm.epochs[arm.end_of_stable_epoch]
            rows.append([arm.arm, str(end.epoch), *_score_cells(end)])
    return Table(["Arm", "Epoch", "Strict", "Lenient"], rows)


def beside_the_reference(results: Results) -> Table:
    reference = results.summary.reference
    their_arms = reference["arms"] if reference else []
    rows = []
    for theirs in their_arms:
        if ours := results.study.arms.get(theirs["arm"]):
            end = theirs["epochs"][-1]
            there = [percent(end["strict"], end["strict_interval"]), str(len(theirs["seeds"])), str(end["epoch"])]
            rows.append([ours.arm, score_cell(ours.epochs[-1], "strict"), *there])
    return Table(["Arm", "Here", "Reference", "Its seeds", "Its epochs"], rows)


def gains(results: Results) -> Table:
    rows = []
    for arm in results.summary.arms:
        before = arm.epochs[0]
        after = arm.epochs[-1]
        formatted = f"{before.format_rate:.0%}, {after.format_rate:.0%}"
        truncated = f"{before.truncated:.0%}, {after.truncated:.0%}"
        rows.append([arm.arm, *_gain_cells(arm), points(arm.gain.format_part), formatted, truncated])
    header = ["Arm", "Strict gain", "Lenient gain", "Format part", "In format, before and after", "Truncated, likewise"]
    return Table(header, rows)


def gains_by_reward(results: Results) -> Table:
    rows = [[arm.arm, results.recipe(arm.arm).reward, *_gain_cells(arm)] for arm in results.summary.arms]
    return Table(["Arm", "Reward", "Strict gain", "Lenient gain"], rows)


def baseline(results: Results) -> Table:
    untrained = results.summary.baseline
    rows = [[str(untrained.shots), *_score_cells(untrained)]] if untrained else []
    return Table(["Examples", "Strict", "Lenient"], rows)


def against_baseline(results: Results) -> Table:
    summary = results.summary
    rows = []
    if summary.baseline and summary.against_baseline:
        strict, lenient = _score_cells(summary.baseline)
        rows.append(["untrained", str(summary.baseline.shots), strict, "-", lenient, "-"])
    for lead in summary.against_baseline:
        row = [lead.arm, str(results.recipe(lead.arm).data.shots)]
        for score in SCORES:
            row += [score_cell(summary.arm(lead.arm).epochs[-1], score), gain_cell(getattr(lead, score))]
        rows.append(row)
    header = ["Model", "Examples", "Strict", "Strict, minus untrained", "Lenient", "Lenient, minus untrained"]
    return Table(header, rows)


def start(results: Results) -> Table:
    return start_table(results.study)


def start_table(study: Study) -> Table:
    rows = []
    for untrained in start_scores(study):
        scores = untrained.scores
        rows.append([str(untrained.shots), *_score_cells(scores), points(scores.lenient - scores.strict)])
    return Table(["Worked examples", "Strict", "Lenient", "Lost to the format"], rows)


def runs(results: Results) -> Table:
    header = ["Arm", "Seed", "Status", "Epoch", "Strict", "Lenient", "Strict gain", "p"]
    for score in SCORES:
        header += [f"Fixed, {score}", f"Broken, {score}"]
    rows = [_run_row(run) for run in results.summary.runs]
    rows += [[arm, str(seed), "not started"] for arm, seed in results.summary.not_started]
    return Table(header, [row + ["-"] * (len(header) - len(row)) for row in rows])


def reevaluations(results: Results) -> Table:
    rows = []
    for evaluation in results.summary.reevaluations:
        shares = [evaluation.strict, evaluation.lenient, evaluation.same_text, evaluation.same_score]
        rows.append([evaluation.arm, str(evaluation.seed), evaluation.engine, *map(percent, shares)])
    return Table(["Arm", "Seed", "Engine", "Strict", "Lenient", "Same text", "Same strict score"], rows)


def sampled(score: Score, results: Results) -> Table:
    largest_k = min((row["samples"] for row in results.summary.sampled), default=1)
    vote = "majority_vote" if score == "strict" else "lenient_majority_vote"
    rows = []
    for arm, of_arm in by_arm(results.summary.sampled).items():
        # A single sample has no vote: it is its own majority.
        majority = fmean(row[vote if vote in row else score] for row in of_arm)
        shares = [mean_pass_at(of_arm, score, 1), mean_pass_at(of_arm, score, largest_k), majority]
        rows.append([arm or _BEFORE_TRAINING, *map(percent, shares)])
    return Table(["Model", "pass@1", f"pass@{largest_k}", "Majority vote"], rows)


def transfer(results: Results) -> Table:
    rows = []
    for arm, of_arm in by_arm(results.summary.transfer).items():
        cells = [_transfer_cell(of_arm, score, results.summary.confidence) for score in SCORES]
        rows.append([arm or _BEFORE_TRAINING, *cells])
    return Table(["Model", "Strict", "Lenient"], rows)


def examples(results: Results) -> Table:
    rows = []
    if count := results.notes.examples:
        for arm, ended in results.study.ended.items():
            rows += [[arm, *row] for row in _example_rows(ended[0], count, results.study.rescored)]
    return Table(["Arm", "Change", "Problem", "Gold", "Before", "After"], rows)


def rescored(results: Results) -> Table:
    rows = []
    for run in results.study.runs:
        for epoch in range(len(run.test)):
            if both := results.study.rescored.get((run.manifest.run_id, epoch)):
                place = {"arm": run.arm, "seed": run.manifest.seed, "epoch": epoch}
                row = [*map(str, place.values()), Count(both.differs.sum(), **place, outcome="rescored")]
                for score in SCORES:
                    row += [percent(both.stored.share(score)), percent(both.newest.share(score))]
                rows.append(row)
    header = ["Arm", "Seed", "Epoch", "Read otherwise", "Strict", "Newest strict", "Lenient", "Newest lenient"]
    return Table(header, rows)


def score_cell(scores: ArmEpoch | Baseline, score: Score) -> str:
    return percent(share_of(scores, score), interval_of(scores, score))


def gain_cell(gain: Gain) -> str:
    return points(gain.difference, gain.interval)


def _score_cells(scores: ArmEpoch | Baseline) -> list[str]:
    return [score_cell(scores, score) for score in SCORES]


def _gain_cells(arm: ArmResult) -> list[str]:
    return [gain_cell(arm.gain.strict), gain_cell(arm.gain.lenient)]


def _transfer_cell(rows: Rows, score: Score, confidence: float) -> str:
    shares = [row[score] for row in rows]
    mean = percent(fmean(shares), accuracy_interval(shares, rows[0]["n"], confidence))
    change = mean_change(rows, score)
    return mean if change is None else f"{mean}, {points(change)} points"


def _run_row(run: RunSummary) -> list[str]:
    row = [run.counted_as, str(run.seed), f"{run.status}, collapsed" if run.collapsed else run.status]
    if not run.gain:
        return row
    last = run.epochs[-1]
    row += [f"{len(run.epochs) - 1} of {run.planned_epochs}", percent(last.strict), percent(last.lenient)]
    row += [gain_cell(run.gain.strict), number(run.gain.strict.p, ".2g")]
    for score in SCORES:
        gain: Gain = getattr(run.gain, score)
        row.append(Count(gain.fixed, arm=run.counted_as, seed=run.seed, outcome="fixed", score=score))
        row.append(Count(gain.broken, arm=run.counted_as, seed=run.seed, outcome="broken", score=score))
    return row


def _example_rows(run: RunResult, count: int, rescored: RescoredEpochs) -> Iterator[list[str]]:
    before = run.test[0]
    after = run.test[-1]
    kinds = {
        "Right before, and now in format too": before.lenient & ~before.strict & after.strict,
        "Wrong before, and now right": ~before.lenient & after.lenient,
        "Right before, and now wrong": before.lenient & ~after.lenient,
    }
    old = run.record.read_answers("test", 0)
    new = run.record.read_answers("test", len(run.test) - 1)
    ends = [rescored.get((run.manifest.run_id, epoch)) for epoch in (0, len(run.test) - 1)]
    for kind, flags in kinds.items():
        label = f"{kind} ({flags.sum():,} of {len(flags):,})"
        for place in np.flatnonzero(flags)[:count]:
            texts = [old[place].gold, old[place].output, new[place].output]
            is_read_otherwise = any(end and end.differs[place] for end in ends)
            change = f"{label}. {phrase('read_otherwise')}" if is_read_otherwise else label
            yield [change, old[place].id, *map(_shortened, texts)]


def _shortened(answer: str) -> str:
    text = " ".join(answer.split())
    if len(text) <= _EXAMPLE_CHARACTERS:
        return text
    half = _EXAMPLE_CHARACTERS // 2
    return f"{text[:half]} [...] {text[-half:]}"
