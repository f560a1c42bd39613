"""Tables of what was run, and of what the post, another study or other people ran."""

from collections.abc import Callable, Mapping

from pydantic import BaseModel

from klrepro.record.events import RestartEvent
from klrepro.record.manifest import Manifest
from klrepro.results.analysis.study import Study
from klrepro.results.claims.evidence import is_qwen_7b
from klrepro.results.claims.published_runs import Entry, load_published_runs
from klrepro.results.report.parts import Link, Table
from klrepro.results.report.phrases import arm_labels, as_typed, short_link
from klrepro.results.report.results import Results
from klrepro.results.report.tables.scores import score_cell
from klrepro.spec.load import RECIPES, flatten
from klrepro.util.terminal import duration
from klrepro.util.wording import counted, number
from klrepro.util.yaml_text import read_yaml
from klrepro.verl.config.translate import Settings
from klrepro.verl.logs.facts import model_name

_HEADER = ["What", "Value"]


class _PostSetting(BaseModel):
    """An entry of recipes/post.yaml."""

    post: object = None
    """The post's value, or None if the post does not give one."""
    why: str = ""
    when: Settings = {}
    """The settings that an arm must have for `why` to be true of it."""


def what_ran(results: Results) -> Table:
    study = results.study
    first = study.first
    seeds: dict[str, list[str]] = {}
    for run in study.runs:
        seeds.setdefault(run.arm, []).append(str(run.manifest.seed))
    sizes = [f"{size:,} {split}" for split, size in first.problems.items() if study.trains or split != "train"]
    rows = [
        ["Model", first.model.name],
        ["Problems", f"{first.dataset.name}: {', '.join(sizes)}"],
        ["Arms and seeds", "; ".join(f"{arm} ({', '.join(numbers)})" for arm, numbers in seeds.items())],
        ["Length", _distinct(study, _length)],
        ["Hardware", _distinct(study, _hardware)],
        ["Changed settings", _distinct(study, _changes)],
        ["Scorer", f"{results.summary.grader}, version {results.summary.grader_version}"],
    ]
    rows += [["Not run", f"{arm}: {reason}"] for arm, reason in study.not_run.items()]
    return Table(_HEADER, rows, prose_columns=[0])


def methods(results: Results) -> Table:
    """What each arm trained with. There is no row for what it takes from its algorithm unchanged."""
    labels = arm_labels(results.study)
    recipes = {run.arm: run.manifest.recipe for run in results.study.runs}
    rows = []
    for arm, recipe in recipes.items():
        parameters = ", ".join(f"{name}={as_typed(value)}" for name, value in recipe.parameters.items())
        parts = {
            "Method": labels[arm],
            "Algorithm": recipe.algorithm,
            "Advantage": recipe.advantage,
            "Checksum of the advantage": recipe.advantage_sha256,
            "Loss": recipe.loss,
            "Checksum of the loss": recipe.loss_sha256,
            "Parameters": parameters,
            "Checksum of the plug-ins": recipe.verl_sha256,
        }
        rows += [[arm, what, value] for what, value in parts.items() if value]
    return Table(["Arm", *_HEADER], rows, prose_columns=[1])


def provenance(results: Results) -> Table:
    study = results.study
    rows = [
        ["Model revision", study.first.model.revision],
        ["Problems' revision", study.first.dataset.revision],
        ["Software", _distinct(study, _software)],
        ["Commit", _distinct(study, lambda manifest: manifest.commit or "not run from a checkout")],
        ["Protocol", _distinct(study, lambda manifest: manifest.protocol_hash)],
        ["First run began", min(run.manifest.started for run in study.runs)],
        ["Time in all runs", duration(sum(run.history.seconds for run in study.runs))],
        ["Restarts", _restarts(study)],
    ]
    return Table(_HEADER, rows, prose_columns=[0])


def departures_from_the_post(results: Results) -> Table:
    configs: dict[str, Settings] = {}
    compared: dict[str, _PostSetting] = {}
    for run in results.study.runs:
        manifest = run.manifest
        configs[manifest.arm] = dict(flatten(manifest.recipe.model_dump() | {"verl": manifest.config.verl}))
        compared |= {key.replace("verl.+", "verl."): _PostSetting() for key in manifest.changes}
    compared |= {key: _PostSetting(**entry) for key, entry in read_yaml(RECIPES / "post.yaml").items()}

    rows = []
    for key, setting in compared.items():
        with_key = {arm: config for arm, config in configs.items() if key in config}
        values = {arm: as_typed(config[key]) for arm, config in with_key.items()}
        if any(value != as_typed(setting.post) for value in values.values()):
            post = "not given" if setting.post is None else as_typed(setting.post)
            rows.append([key, post, _values_by_arm(values), _note(setting, with_key)])
    return Table(["Setting", "The post", "Here", "Note"], rows)


def departures_from_study(results: Results) -> Table:
    by_arm = {run.manifest.arm: run.manifest.report.departures for run in results.study.runs}
    arms_by_row: dict[tuple[str, ...], list[str]] = {}
    for arm, departures in by_arm.items():
        for departure in departures:
            is_unset = departure.key.startswith("verl.") and departure.there is None
            there = "not set" if is_unset else as_typed(departure.there)
            arms_by_row.setdefault((departure.key, there, as_typed(departure.here), departure.why), []).append(arm)
    rows = []
    for (key, there, here, why), arms in arms_by_row.items():
        if len(arms) < len(by_arm):
            here += f" ({', '.join(arms)})"
        rows.append([key, there, here, why])
    return Table(["Setting", f"In {results.notes.departures_from}", "Here", "Why"], rows)


def others_runs(_: Results) -> Table:
    rows = []
    for entry in load_published_runs().entries:
        method = _stated(entry.model, entry.algorithm, entry.scorer)
        source = Link(f"a {entry.read_from} in {entry.source.repository}", entry.source.url)
        rows.append([*method, *_ends(entry), number(entry.steps, ","), source])
    return Table(["Model", "Algorithm", "Scorer", "Start", "End", "Steps", "Read from"], rows)


def published_scores(_: Results) -> Table:
    scores = load_published_runs().scores
    rows = [[score.model, score.what, f"{100 * score.score:.3g}%", short_link(score.url)] for score in scores]
    return Table(["Model", "What", "Score", "Source"], rows)


def published_for_the_model(results: Results) -> Table:
    published = published_scores(results)
    rows = []
    if results.summary.dataset == "gsm8k":
        rows = [cells for model, *cells in published.rows if model == model_name(results.summary.model)]
    return Table(published.header[1:], rows)


def beside_the_claim(results: Results) -> Table:
    summary = results.summary
    rows = []
    for arm in summary.arms:
        ends = [score_cell(arm.epochs[0], "strict"), score_cell(arm.epochs[-1], "strict")]
        rows.append(["Measured here", model_name(summary.model), f"{arm.arm}, on {summary.dataset}", *ends])
    claim = results.study.protocol.accuracy
    claimed = [number(claim.start, ".0%"), f"{claim.end:.0%}"]
    rows.append(["The post's claim", model_name(claim.scope.model), "PPO", *claimed])
    for entry in filter(is_qwen_7b, load_published_runs().entries):
        rows.append([Link("Another's run", entry.source.url), *_stated(entry.model, entry.algorithm), *_ends(entry)])
    return Table(["Source", "Model", "Training", "Start", "End"], rows)


def _distinct(study: Study, describe: Callable[[Manifest], str]) -> str:
    """Describes every run, and lists each description once."""
    return "; ".join(dict.fromkeys(describe(run.manifest) for run in study.runs))


def _length(manifest: Manifest) -> str:
    if not manifest.steps:
        return "no training"
    length = f"{counted(manifest.steps, 'step')} in {counted(manifest.epochs, 'epoch')}"
    skipped = manifest.skipped_each_epoch
    return f"{length}, each skipping {skipped} training problems" if skipped else length


def _hardware(manifest: Manifest) -> str:
    hardware = manifest.hardware
    names = sorted({gpu.name for gpu in hardware.gpus})
    gpus = f"{len(hardware.gpus)} x {' and '.join(names)}" if names else "no GPU"
    return f"{gpus}, {hardware.cores} cores of {hardware.processor}"


def _changes(manifest: Manifest) -> str:
    """Lists the changed settings. A verl setting that may be a path is only named, since this table goes to W&B."""
    given = {key.replace("+verl.", "verl.+"): as_typed(value) for key, value in manifest.settings.items()}
    shown = {key: value for key, value in given.items() if not (key.startswith("verl.") and "/" in value)}
    return ", ".join(f"{key}={shown[key]}" if key in shown else key for key in manifest.changes) or "none"


def _software(manifest: Manifest) -> str:
    return ", ".join(f"{name} {version}" for name, version in manifest.versions.items())


def _restarts(study: Study) -> str:
    count = 0
    changed: set[str] = set()
    for run in study.runs:
        for restart in run.history.of(RestartEvent):
            count += 1
            changed.update(restart.changes)
    if not changed:
        return str(count)
    return f"{count}, some with other {' and '.join(sorted(changed))}: see events.jsonl"


def _values_by_arm(values: Mapping[str, str]) -> str:
    """Lists the arms' values of a setting. The arms are named only if they differ."""
    arms_by_value: dict[str, list[str]] = {}
    for arm, value in values.items():
        arms_by_value.setdefault(value, []).append(arm)
    if len(arms_by_value) == 1:
        (value,) = arms_by_value
        return value
    return "; ".join(f"{value} ({', '.join(arms)})" for value, arms in arms_by_value.items())


def _note(setting: _PostSetting, configs: Mapping[str, Settings]) -> str:
    """The reason for a departure, given only for the arms of which it is true."""
    fitting = [arm for arm, config in configs.items() if setting.when.items() <= config.items()]
    if not fitting or not setting.why:
        return ""
    return setting.why if len(fitting) == len(configs) else f"For {', '.join(fitting)}: {setting.why}"


def _stated(*texts: str | None) -> list[str]:
    return [text or "not stated" for text in texts]


def _ends(entry: Entry) -> list[str]:
    return [number(entry.start, ".1%"), number(entry.end, ".1%")]
