"""Tables that quote the post, another study's file, or the ledger of other people's runs."""

from typing import Any

from klrepro.evidence.findings import is_qwen_7b
from klrepro.evidence.ledger import Entry, Ledger, load_ledger, model_name
from klrepro.recipe.load import RECIPES, flatten
from klrepro.report.parts import Link, Table
from klrepro.report.repeat import as_typed
from klrepro.report.results import Results
from klrepro.report.sources import short_link
from klrepro.util.numbers import number, percent
from klrepro.util.yaml_text import read_yaml


def departures_from_the_post(results: Results) -> Table:
    manifests = [run.manifest for run in results.study.runs]
    configs = {each.arm: dict(flatten(each.config["recipe"] | {"verl": each.config["verl"]})) for each in manifests}
    yours = {key.replace("verl.+", "verl."): {"post": None} for each in manifests for key in each.changes}
    rows = []
    for key, entry in (yours | read_yaml(RECIPES / "post.yaml")).items():
        with_key = {arm: config for arm, config in configs.items() if key in config}
        arms_by_value: dict[str, list[str]] = {}
        for arm, config in with_key.items():
            arms_by_value.setdefault(as_typed(config[key]), []).append(arm)
        if set(arms_by_value) - {as_typed(entry["post"])}:
            by_arm = [f"{value} ({', '.join(arms)})" for value, arms in arms_by_value.items()]
            here = "; ".join(by_arm if len(by_arm) > 1 else arms_by_value)
            post = "not given" if entry["post"] is None else as_typed(entry["post"])
            rows.append([key, post, here, _note(entry, with_key)])
    return Table(["Setting", "The post", "Here", "Note"], rows)


def departures_from_study(results: Results) -> Table:
    by_arm = {run.manifest.arm: run.manifest.report.departures for run in results.study.runs}
    arms_by_row: dict[tuple[str, ...], list[str]] = {}
    for arm, of_arm in by_arm.items():
        for each in of_arm:
            there = "not set" if each.key.startswith("verl.") and each.there is None else as_typed(each.there)
            arms_by_row.setdefault((each.key, there, as_typed(each.here), each.why), []).append(arm)
    rows = [
        [key, there, here if len(arms) == len(by_arm) else f"{here} ({', '.join(arms)})", why]
        for (key, there, here, why), arms in arms_by_row.items()
    ]
    return Table(["Setting", f"In {results.notes.departures_from}", "Here", "Why"], rows)


def others_runs(_: Results) -> Table:
    return table_of_runs(load_ledger())


def published_scores(_: Results) -> Table:
    return table_of_scores(load_ledger())


def published_for_the_model(results: Results) -> Table:
    scores, summary = table_of_scores(load_ledger()), results.summary
    rows = [cells for model, *cells in scores.rows if model == model_name(summary.model) and summary.dataset == "gsm8k"]
    return Table(scores.header[1:], rows)


def beside_the_claim(results: Results) -> Table:
    summary, claim = results.summary, results.study.protocol.accuracy
    ours = [
        [
            "Measured here",
            model_name(summary.model),
            f"{arm.arm}, on {summary.dataset}",
            *(percent(end.strict, end.strict_interval) for end in (arm.epochs[0], arm.epochs[-1])),
        ]
        for arm in summary.arms
    ]
    claimed = ["The post's claim", model_name(claim.scope.model), "PPO", number(claim.start, ".0%"), f"{claim.end:.0%}"]
    others = [
        [Link("Another's run", entry.source.url), *_stated(entry.model, entry.algorithm), *_ends(entry)]
        for entry in filter(is_qwen_7b, load_ledger().entries)
    ]
    return Table(["Source", "Model", "Training", "Start", "End"], [*ours, claimed, *others])


def table_of_runs(ledger: Ledger) -> Table:
    rows = [
        [
            *_stated(entry.model, entry.algorithm, entry.scorer),
            *_ends(entry),
            number(entry.steps, ","),
            Link(f"a {entry.read_from} in {entry.source.repository}", entry.source.url),
        ]
        for entry in ledger.entries
    ]
    return Table(["Model", "Algorithm", "Scorer", "Start", "End", "Steps", "Read from"], rows)


def table_of_scores(ledger: Ledger) -> Table:
    rows = [[score.model, score.what, f"{100 * score.score:.3g}%", short_link(score.url)] for score in ledger.scores]
    return Table(["Model", "What", "Score", "Source"], rows)


def _stated(*texts: str | None) -> list[str]:
    return [text or "not stated" for text in texts]


def _ends(entry: Entry) -> list[str]:
    return [number(entry.start, ".1%"), number(entry.end, ".1%")]


def _note(entry: dict[str, Any], configs: dict[str, dict[str, Any]]) -> str:
    """Only for the arms of which it is true."""
    fitting = [arm for arm, config in configs.items() if entry.get("when", {}).items() <= config.items()]
    if not (fitting and entry.get("why")):
        return ""
    return entry["why"] if len(fitting) == len(configs) else f"For {', '.join(fitting)}: {entry['why']}"
