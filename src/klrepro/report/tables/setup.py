"""Tables of what was run, from the runs' manifests."""

from collections.abc import Callable

from klrepro.analysis.study import Study
from klrepro.record.history import changes_at
from klrepro.record.manifest import Manifest
from klrepro.report.parts import Table
from klrepro.report.repeat import as_typed
from klrepro.report.results import Results
from klrepro.util.terminal import duration
from klrepro.util.wording import counted

_HEADER = ["What", "Value"]


def what_ran(results: Results) -> Table:
    study, first = results.study, results.study.first
    seeds: dict[str, list[str]] = {}
    for run in study.runs:
        seeds.setdefault(run.arm, []).append(str(run.manifest.seed))
    sizes = [f"{size:,} {split}" for split, size in first.problems.items() if study.trains or split != "train"]
    rows = [
        ["Model", first.model.name],
        ["Problems", f"{first.dataset.name}: {', '.join(sizes)}"],
        ["Arms and seeds", "; ".join(f"{arm} ({', '.join(numbers)})" for arm, numbers in seeds.items())],
        ["Length", _each(study, _length)],
        ["Hardware", _each(study, _hardware)],
        ["Changed settings", _each(study, _changes)],
        ["Scorer", f"{results.summary.grader}, version {results.summary.grader_version}"],
        *(["Not run", f"{arm}: {reason}"] for arm, reason in study.not_run.items()),
    ]
    return Table(_HEADER, rows, prose_columns=[0])


def provenance(results: Results) -> Table:
    study, first = results.study, results.study.first
    restarts = [event for run in study.runs for event in run.history.of("restart")]
    later = sorted({key for event in restarts for key in changes_at(event)})
    with_changes = f", some with other {' and '.join(later)}: see events.jsonl" if later else ""
    rows = [
        ["Model revision", first.model.revision],
        ["Problems' revision", first.dataset.revision],
        ["Software", _each(study, lambda manifest: ", ".join(map(" ".join, manifest.versions.items())))],
        ["Commit", _each(study, lambda manifest: manifest.commit or "not run from a checkout")],
        ["Protocol", _each(study, lambda manifest: manifest.protocol_hash)],
        ["First run began", min(run.manifest.started for run in study.runs)],
        ["Time in all runs", duration(sum(run.history.seconds for run in study.runs))],
        ["Restarts", f"{len(restarts)}{with_changes}"],
    ]
    return Table(_HEADER, rows, prose_columns=[0])


def _each(study: Study, describe: Callable[[Manifest], str]) -> str:
    return "; ".join(dict.fromkeys(describe(run.manifest) for run in study.runs))


def _changes(manifest: Manifest) -> str:
    """A verl setting is free text. If it may be a path it is only named, since this table goes to W&B."""
    given = {key.replace("+verl.", "verl.+"): as_typed(value) for key, value in manifest.settings.items()}
    shown = {key: value for key, value in given.items() if not (key.startswith("verl.") and "/" in value)}
    return ", ".join(f"{key}={shown[key]}" if key in shown else key for key in manifest.changes) or "none"


def _length(manifest: Manifest) -> str:
    if not manifest.steps:
        return "no training"
    length = f"{counted(manifest.steps, 'step')} in {counted(manifest.epochs, 'epoch')}"
    skipped = manifest.skipped_each_epoch
    return f"{length}, each skipping {skipped} training problems" if skipped else length


def _hardware(manifest: Manifest) -> str:
    hardware = manifest.hardware
    names = sorted({gpu["name"] for gpu in hardware["gpus"]})
    gpus = f"{len(hardware['gpus'])} x {' and '.join(names)}" if names else "no GPU"
    return f"{gpus}, {hardware['cores']} cores of {hardware['processor']}"
