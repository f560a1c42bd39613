"""What the report says, as plain text. The templates only lay it out, so HTML and Markdown cannot differ."""

from dataclasses import dataclass, field

from klrepro.analysis.protocol import Protocol
from klrepro.analysis.results import ArmResult, RunResult, average_arms, representative
from klrepro.analysis.verdicts import Claim, judge_claims
from klrepro.report.figures import accuracy_figure, kl_figure
from klrepro.terminal import duration


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    table: list[list[str]] = field(default_factory=list)
    """The first row is the header."""
    figure: str | None = None


@dataclass(frozen=True)
class Report:
    title: str
    finding: str
    sections: list[Section]
    figures: dict[str, bytes]


def build_report(runs: list[RunResult], protocol: Protocol) -> Report:
    first, claims = representative(runs), judge_claims(runs, protocol)
    arms = average_arms(runs, protocol.confidence)
    sections = [
        _accuracy(runs, arms, protocol.confidence),
        _verdicts(claims, protocol),
        _runs(runs),
        Section(
            "KL to the reference",
            "On each step's training samples, from the same line of verl in every arm. One line for each run.",
            figure="kl",
        ),
        _provenance(runs),
    ]
    figures = {"accuracy": accuracy_figure(runs, arms), "kl": kl_figure(runs)}
    return Report(f"Study {first.study}: {first.purpose}", _finding(runs, claims[0], protocol), sections, figures)


def _finding(runs: list[RunResult], accuracy: Claim, protocol: Protocol) -> str:
    incomplete = sum(run.manifest.status != "complete" for run in runs)
    caveat = f" {incomplete} of {len(runs)} runs are not complete, and are left out of the means." if incomplete else ""
    return f"The claim that {protocol.claims['accuracy']} is {accuracy.verdict.upper()}. {accuracy.reason}{caveat}"


def _accuracy(runs: list[RunResult], arms: list[ArmResult], confidence: float) -> Section:
    problems = representative(runs).problems["test"]
    text = (
        f"Greedy, zero-shot answers to {problems:,} test problems, before training and after "
        "the last epoch. Strict is verl's rule and the reward: the answer must follow '#### '. Lenient takes the "
        "final answer in any form, so a gain in strict alone is a gain in format. "
        f"Bands and brackets are {confidence:.0%} intervals over problems and, where an arm has more than one, seeds."
    )
    table = [["Arm", "Seeds", "Strict before", "Strict after", "Lenient before", "Lenient after"]]
    for arm in arms:
        ends = (arm.epochs[0], arm.epochs[-1])
        cells = [_with_interval(end.strict, end.strict_interval) for end in ends]
        cells += [_with_interval(end.lenient, end.lenient_interval) for end in ends]
        table.append([arm.arm, str(len(arm.seeds)), *cells])
    return Section("Accuracy", text, table, "accuracy")


def _verdicts(claims: list[Claim], protocol: Protocol) -> Section:
    rows = [[protocol.claims[claim.id], claim.verdict, claim.reason] for claim in claims]
    return Section("The post's claims", "Judged by eval/protocol.yaml.", [["Claim", "Verdict", "Why"], *rows])


def _runs(runs: list[RunResult]) -> Section:
    table = [["Arm", "Seed", "Status", "Steps", "Time", "Strict", "Lenient", "Cut off"]]
    for run in runs:
        manifest, last = run.manifest, run.epochs[-1:]
        scores = [f"{value:.1%}" for end in last for value in (end.strict, end.lenient, end.truncated)] or ["-"] * 3
        time = "-" if manifest.seconds is None else duration(manifest.seconds)
        steps = f"{len(run.metrics)} of {manifest.steps}"
        table.append([manifest.arm, str(manifest.seed), manifest.status, steps, time, *scores])
    text = "Test scores at each run's last evaluation. 'Cut off' is the share of answers that reached the length limit."
    return Section("Runs", text, table)


def _provenance(runs: list[RunResult]) -> Section:
    facts: dict[str, list[str]] = {}
    for manifest in (run.manifest for run in runs):
        hardware = manifest.hardware
        gpus = sorted({gpu["name"] for gpu in hardware["gpus"]})
        devices = f"{len(hardware['gpus'])} x {' and '.join(gpus)}" if gpus else "no GPU"
        for name, value in {
            "Model": f"{manifest.model.name} at {manifest.model.revision}",
            "Problems": f"{manifest.dataset.name} at {manifest.dataset.revision}",
            "Split": ", ".join(f"{count:,} {split}" for split, count in manifest.problems.items()),
            "Changed settings": ", ".join(manifest.changes) or "none",
            "Hardware": f"{devices}, {hardware['cores']} cores of {hardware['processor']}",
            "Software": ", ".join(f"{package} {version}" for package, version in manifest.versions.items()),
            "Commit": manifest.commit or "not run from a checkout",
        }.items():
            facts.setdefault(name, []).append(value)
    rows = [[name, "; ".join(dict.fromkeys(values))] for name, values in facts.items()]
    return Section("What ran", "Each run's manifest.json holds its whole config.", [["What", "Value"], *rows])


def _with_interval(value: float, interval: tuple[float, float]) -> str:
    return f"{value:.1%} ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})"
