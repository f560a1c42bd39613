"""What pulled on the policy: the KL term, the reward, and the groups that gave no gradient."""

from functools import partial
from statistics import fmean

from matplotlib.axes import Axes

from klrepro.analysis.results import RunResult
from klrepro.analysis.study import Study
from klrepro.protocol.intervals import mean_interval
from klrepro.record.history import COMMON_KL, series
from klrepro.record.scores import SCORES
from klrepro.report.accuracy_charts import arm_styles
from klrepro.report.drawing import Style, percent_axis, say_empty
from klrepro.report.parts import Chart, Section, Table
from klrepro.util.numbers import number, percent, points


def signal_sections(study: Study) -> list[Section]:
    questions = {"estimators": _estimators, "controls": _controls, "algorithms": _by_samples}
    return [questions[study.first.study](study)] if study.first.study in questions else []


def group_sections(study: Study) -> list[Section]:
    shares = {
        arm: [share for run in runs if (share := run.training.groups_without_signal) is not None]
        for arm, runs in study.ended.items()
    }
    rows = [
        [arm, percent(fmean(each)), f"{study.arms[arm].epochs[-1].samples:,.0f}"]
        for arm, each in shares.items()
        if each
    ]
    text = (
        "When all the samples of a prompt get one reward, none is better than another, and the group teaches nothing. "
        "DAPO drops such groups and draws others, which count among its samples."
    )
    table = Table(["Arm", "Groups without signal", "Samples drawn"], rows)
    return [Section("Groups without signal", text, tables=[table])] if rows else []


def last_epoch_kl(run: RunResult) -> float | None:
    kl = series(run.steps, COMMON_KL)[-max(1, run.manifest.steps // run.manifest.epochs) :]
    return fmean(kl) if kl else None


def _estimators(study: Study) -> Section:
    kl = {arm: {run.manifest.seed: last_epoch_kl(run) for run in runs} for arm, runs in study.ended.items()}
    free, rows = kl.get("no_kl", {}), []
    for arm, by_seed in kl.items():
        known = {seed: value for seed, value in by_seed.items() if value is not None}
        changes = [value - base for seed, value in known.items() if (base := free.get(seed)) and arm != "no_kl"]
        ends = mean_interval(changes, study.protocol.confidence)
        change = number(fmean(changes) if changes else None, "+.2g") + (
            " ({:+.2g} to {:+.2g})".format(*ends) if ends else ""
        )
        last = study.arms[arm].epochs[-1]
        mean = number(fmean(known.values()) if known else None)
        rows.append([arm, mean, change, percent(last.strict, last.strict_interval)])
    text = (
        "KL to the reference is measured by k3 in every arm, whatever its penalty uses, over the training samples of "
        "the last epoch. A term that pulls lowers it below no_kl's. Differences are paired by seed, and one seed gives "
        "no interval."
    )
    chart = Chart("kl-against-accuracy", "KL against test accuracy. Each mark is a seed.", partial(_draw_kl, study))
    return Section("Can KL pull at all?", text, [chart], [Table(["Arm", "KL", "Minus no_kl's", "Strict"], rows)])


def _draw_kl(study: Study, axes: Axes) -> None:
    if not study.ended:
        return say_empty(axes, "No run has ended.")
    for arm, runs in study.ended.items():
        marks = [(kl, run.test[-1].share("strict")) for run in runs if (kl := last_epoch_kl(run)) is not None]
        look: Style = arm_styles(study)[arm] | {"linestyle": "", "markersize": 5, "clip_on": False}
        axes.plot([kl for kl, _ in marks], [share for _, share in marks], label=arm, **look)
    axes.set_xlabel("KL to the reference in the last epoch, by k3")
    axes.set_xlim(left=0)
    percent_axis(axes, "Strict test accuracy")


def _by_samples(study: Study) -> Section:
    budget = min((run.training.costs[-1].samples for runs in study.ended.values() for run in runs), default=0)
    reached = {arm: {run.manifest.seed: _on_reaching(budget, run) for run in runs} for arm, runs in study.ended.items()}
    first, rows = next(iter(reached), ""), []
    for arm, by_seed in reached.items():
        samples, scores = zip(*by_seed.values(), strict=True)
        leads = [score - reached[first][seed][1] for seed, (_, score) in by_seed.items() if seed in reached[first]]
        ends = mean_interval(leads, study.protocol.confidence)
        lead = points(fmean(leads), ends) if leads and arm != first else "-"
        rows.append([arm, f"{fmean(samples):,.0f}", percent(fmean(scores)), lead])
    text = (
        f"Each run is taken at its first evaluation after {budget:,} training samples, which is all that the cheapest "
        "run drew. An arm that has drawn more by then is favoured. Differences are in points, paired by seed, and "
        "their intervals are not corrected for their number."
    )
    table = Table(["Arm", "Samples drawn", "Strict", f"Minus {first}'s"], rows)
    return Section("Which learns most for each sample?", text, tables=[table])


def _on_reaching(budget: int, run: RunResult) -> tuple[int, float]:
    evaluations = zip(run.training.costs, run.test, strict=True)
    return next((cost.samples, scored.share("strict")) for cost, scored in evaluations if cost.samples >= budget)


def _controls(study: Study) -> Section:
    rows = [
        [
            arm.arm,
            study.ended[arm.arm][0].manifest.config["recipe"]["reward"],
            *(points(gain.difference, gain.interval) for gain in (getattr(arm.gain, score) for score in SCORES)),
        ]
        for arm in study.arms.values()
    ]
    text = (
        "The reward 'format' pays for any number after '#### ', and 'random' is a coin toss. Neither knows the answer, "
        "so only what the true reward gains beyond them was learnt from it. Gains are in points."
    )
    return Section("What did it learn?", text, tables=[Table(["Arm", "Reward", "Strict gain", "Lenient gain"], rows)])
