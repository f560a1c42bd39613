"""What other people's runs say of each claim, by one rule."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Literal

from klrepro.results.claims.protocol import Accuracy, Protocol, has_fallen
from klrepro.results.claims.published_runs import Entry, PublishedRuns
from klrepro.results.claims.tolerance import against_tolerance
from klrepro.results.statistics import wilson_interval
from klrepro.util.files import JsonObject
from klrepro.util.terminal import table
from klrepro.util.wording import number, percent
from klrepro.verl.logs.facts import Facts, model_name

NOT_OURS = "These are other people's runs. None is the post's recipe, and none changes a verdict of ours."
RULE = (
    "A run counts for a claimed score if it is of the claim's own model and has verl's strict score on GSM8K; for "
    "the score after training it must also be PPO on GSM8K. It rules that score out if its interval lies wholly "
    "outside the protocol's tolerance. A claim is 'unlikely' if all runs that count for one of its scores rule "
    "that score out, 'consistent' if some count and none of its scores is ruled out by all, and otherwise has 'no "
    "evidence'. Other models and scorers are only context."
)
_UNMEASURED = {
    "speed": (
        "No pair of logs has one workload under verl 0.2 and a later version. The 1.4 is from a slide of verl's, on "
        "DAPO, and owes nothing to the post's KL settings."
    ),
    "memory": "The post does not say what was measured.",
    "overlap_idle": "No log has the GPUs' utilisation.",
    "overlap_variance": "No pair of logs differs only in the critic's mini-batch.",
}
_QWEN_7B = re.compile(r"Qwen[\d.]*-7B(-Instruct)?")

Kind = Literal["unlikely", "consistent", "no evidence"]
_STRONGEST_FIRST: Sequence[Kind] = ("unlikely", "consistent", "no evidence")


@dataclass(frozen=True)
class PublishedFinding:
    id: str
    finding: Kind
    reason: str
    entries: list[str]
    """The names of the runs that count."""


def evidence_as_object(published: PublishedRuns, protocol: Protocol) -> JsonObject:
    return {
        "entries": [entry.as_object() for entry in published.entries],
        "scores": [score.model_dump() for score in published.scores],
        "claims": [asdict(finding) for finding in find_all(published.entries, protocol)],
        "rule": RULE,
    }


def evidence_as_text(published: PublishedRuns, protocol: Protocol) -> str:
    lines = [NOT_OURS]
    for entry in published.entries:
        lines += _describe_entry(entry)
    rows = [[score.model, f"{score.score:.1%}", score.what, score.url] for score in published.scores]
    lines += ["\nOther published scores:", table(("Model", "Score", "What", "Source"), rows), f"\nThe rule: {RULE}"]
    for claim in find_all(published.entries, protocol):
        lines.append(f'\n{claim.id}: {claim.finding.upper()}. "{protocol.claims[claim.id]}"')
        lines.append(f"  {claim.reason}")
    return "\n".join(lines)


def find_all(entries: Sequence[Entry], protocol: Protocol) -> list[PublishedFinding]:
    runs = {entry.id: entry for entry in entries}
    why_no_evidence = _UNMEASURED | {
        "collapse": _describe_collapses(entries, protocol),
        "health": _describe_health(entries, protocol),
    }
    findings = []
    for id in protocol.claims:
        if id in why_no_evidence:
            findings.append(PublishedFinding(id, "no evidence", why_no_evidence[id], []))
        else:
            findings.append(find_accuracy(id, runs, protocol))
    return findings


def find_accuracy(id: str, runs: Mapping[str, Facts], protocol: Protocol) -> PublishedFinding:
    """Applies RULE to one of the claims on accuracy. `runs` are by name."""
    claim: Accuracy = getattr(protocol, id)
    kinds: list[Kind] = []
    sentences = []
    counted: list[str] = []
    for when, claimed in (("start", claim.start), ("end", claim.end)):
        if claimed is None:
            continue
        scores = _scores_that_count(when, claim, runs)
        kind, sentence = _judge_scores(when, list(scores.values()), claimed, claim, protocol)
        kinds.append(kind)
        sentences.append(sentence)
        counted += [name for name in scores if name not in counted]
    sentences += _cautions(runs[name] for name in counted)
    if _QWEN_7B.fullmatch(model_name(claim.scope.model)):
        sentences += _context_of_7b_models(runs.values())
    return PublishedFinding(id, min(kinds, key=_STRONGEST_FIRST.index), " ".join(sentences), counted)


def is_qwen_7b(run: Facts) -> bool:
    return bool(_QWEN_7B.fullmatch(run.model or ""))


def _scores_that_count(when: str, claim: Accuracy, runs: Mapping[str, Facts]) -> dict[str, float]:
    """Picks the runs' scores at the 'start' or the 'end' that measure what the claim does."""
    model = model_name(claim.scope.model)
    scores = {}
    for name, run in runs.items():
        score = getattr(run, when)
        if score is None or run.model != model or run.scorer != "strict":
            continue
        if when == "start" or (run.algorithm == "PPO" and run.data == claim.scope.dataset):
            scores[name] = score
    return scores


def _judge_scores(
    when: str, scores: Sequence[float], claimed: float, claim: Accuracy, protocol: Protocol
) -> tuple[Kind, str]:
    model = model_name(claim.scope.model)
    if not scores:
        subject = f"{model} after PPO" if when == "end" else model
        return "no evidence", f"No run gives the {when} of {subject} by that measure."
    problems = protocol.recipe["data.test"]
    intervals = [wilson_interval(score * problems, problems, protocol.confidence_of_verdicts) for score in scores]
    verdicts = {against_tolerance(interval, *claim.tolerance_around(claimed)) for interval in intervals}
    kind: Kind = "unlikely" if verdicts == {"not reproduced"} else "consistent"
    seen = " and ".join(map(percent, scores, intervals))
    return kind, f"By verl's strict rule {model} {when}s at {seen}, against a claimed {100 * claimed:.3g}%."


def _cautions(counted: Iterable[Facts]) -> list[str]:
    cautions = [run.caution for run in counted if isinstance(run, Entry) and run.caution]
    return list(dict.fromkeys(cautions))


def _context_of_7b_models(runs: Iterable[Facts]) -> list[str]:
    ended = [run for run in runs if is_qwen_7b(run) and run.end is not None]
    ends = [run.end for run in ended if run.end is not None]
    if not ends:
        return []
    lowest = percent(min(ends))
    highest = percent(max(ends))
    span = lowest if lowest == highest else f"{lowest} to {highest}"
    sentences = [f"For context, trained Qwen models of 7B end at {span} (runs: {len(ends)})."]
    with_a_log = [run for run in ended if isinstance(run, Entry) and run.read_from == "log"]
    if all("Instruct" in str(run.model) for run in with_a_log):
        sentences.append("Every such end that has a log is an instruct model's.")
    return sentences


def _describe_collapses(entries: Sequence[Entry], protocol: Protocol) -> str:
    with_a_curve = [entry for entry in entries if len(entry.curve) > 1]
    collapsed = sum(has_fallen(list(entry.curve.values()), protocol.collapse_rule) for entry in with_a_curve)
    without_kl = sum(entry.kl == "none" for entry in with_a_curve)
    return (
        f"No recipe was repeated with and without KL. For context, {collapsed} of {len(with_a_curve)} runs with a "
        f"curve collapsed; {without_kl} of those runs had no KL term."
    )


def _describe_health(entries: Sequence[Entry], protocol: Protocol) -> str:
    limit = protocol.health.reference_kl
    means = [entry.mean_kl for entry in entries if entry.mean_kl is not None]
    return (
        f"No run is the post's recipe. For context, the mean KL to the reference is over {limit:g} in "
        f"{sum(mean > limit for mean in means)} of the {len(means)} runs that log it."
    )


def _describe_entry(entry: Entry) -> list[str]:
    scores = f"Start {number(entry.start, '.1%')}, end {number(entry.end, '.1%')}, steps {number(entry.steps, ',')}"
    return [
        f"\n{entry.id}: {entry.model}, {entry.algorithm}. {scores}, from a {entry.read_from}.",
        f"  Differs from the post: {'; '.join(entry.differences)}. {entry.note}".rstrip(),
        f"  {entry.source.url} (licence: {entry.licence})",
    ]
