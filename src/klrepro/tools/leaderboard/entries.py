"""Finds the benchmark's studies, verifies their records, and admits or refuses each arm."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median

from klrepro.record.archive import ArchiveElsewhereError, NoStudyInArchiveError, is_packed, loose_archives, opened
from klrepro.record.evaluations import SAMPLED, START, StoredEvaluation, export_name, further_name
from klrepro.record.events import RestartEvent
from klrepro.record.manifest import Manifest, UsedHardware
from klrepro.record.scores import Scored, strict_share
from klrepro.record.store import RunRecord
from klrepro.record.study_folder import PlannedRuns, find_studies, hides_test, list_records, read_planned_runs
from klrepro.results.analysis.comparisons import ArmScores
from klrepro.results.analysis.runs import MALFORMED, RunResult, read_runs
from klrepro.results.statistics import Interval, accuracy_interval
from klrepro.results.verify.records import check_grades, record_faults
from klrepro.tasks import SCORER_VERSION
from klrepro.tasks.votes import pass_at
from klrepro.tools.leaderboard.rules import BenchmarkRules
from klrepro.tools.replicate import why_it_cannot_repeat
from klrepro.util.errors import InputError, KlreproError, brief
from klrepro.util.paths import REFERENCE_RESULTS, Folders, run_folder
from klrepro.util.wording import counted


@dataclass(frozen=True)
class EnteredStudy:
    """A study's folder or archive, and how the command came to it."""

    path: Path
    is_reference: bool = False
    is_asked_for: bool = False
    """Whether the user named it, or a folder that holds it."""
    is_named: bool = False
    """Whether the user named this very study."""

    def name_of(self, arm: str) -> str:
        """Names an arm. A user's has its folder, so that two arms of one name can be told apart."""
        return arm if self.is_reference else f"{self.path}/{arm}"


@dataclass(frozen=True)
class BenchmarkScores:
    """A model's strict scores, as means over seeds."""

    score: float
    interval: Interval
    pass_at_k: float | None
    """pass@k at the benchmark's number of sampled answers. None if a seed lacks it."""
    transfer: float | None
    """The score on the benchmark's second test set. None if a seed lacks it."""


@dataclass(frozen=True)
class AdmittedArm:
    study: EnteredStudy
    arm: str
    label: str | None
    final: ArmScores
    trained: BenchmarkScores
    untrained: BenchmarkScores
    minutes: float
    """The median over seeds, with the start and the evaluations in training."""
    machines: list[str]
    cannot_repeat: str | None
    """Why `klrepro replicate` is not expected to give the same bits."""


@dataclass(frozen=True)
class RefusedArm:
    study: EnteredStudy
    arm: str
    reasons: list[str]
    fails: bool
    """Whether it makes the command fail."""


@dataclass
class Admissions:
    admitted: dict[frozenset[str], AdmittedArm] = field(default_factory=dict)
    """By the ids of their runs, so that the same runs count once."""
    refused: dict[tuple[object, ...], RefusedArm] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _EvaluatedModel:
    """The starting model or a run's last one. Its `name`, `id` and `epoch` are those of its further evaluations."""

    study_folder: Path
    name: str
    id: str
    epoch: int
    test: Scored


def admit(folders: Sequence[Path], rules: BenchmarkRules, confidence: float) -> Admissions:
    """Judges the reference's arms and those in `folders`, or without any, those in the user's copy of the study."""
    admissions = Admissions()
    studies = _users_studies(folders, rules)
    reference = REFERENCE_RESULTS / rules.study
    if is_packed(reference) or list_records(reference):
        studies.insert(0, EnteredStudy(reference, is_reference=True))
    else:
        admissions.notes.append(f"This install lacks the reference entries. Name results/reference/{rules.study}.")

    seen = set()
    for study in studies:
        if study.path.resolve() in seen:
            continue
        seen.add(study.path.resolve())
        try:
            with opened(study.path) as folder:
                _admit_study(admissions, study, folder, rules, confidence)
        except (ArchiveElsewhereError, NoStudyInArchiveError) as error:
            if study.is_named:
                raise
            admissions.notes.append(str(error))
    return admissions


def _users_studies(folders: Sequence[Path], rules: BenchmarkRules) -> list[EnteredStudy]:
    if not folders:
        own = Folders().results / rules.study
        return [EnteredStudy(own)] if is_packed(own) or list_records(own) else []
    studies = []
    for folder in folders:
        if is_packed(folder) or list_records(folder):
            studies.append(EnteredStudy(folder, is_asked_for=True, is_named=True))
            continue
        archives = loose_archives(folder)
        for path in [*find_studies(folder, required=not archives), *archives]:
            if not path.resolve().is_relative_to(REFERENCE_RESULTS.resolve()):  # those are not the user's
                studies.append(EnteredStudy(path, is_asked_for=True))
    return studies


def _admit_study(
    admissions: Admissions, study: EnteredStudy, folder: Path, rules: BenchmarkRules, confidence: float
) -> None:
    """Adds a study's arms. `folder` holds its records, out of any archive."""
    manifests = _readable_manifests(folder)
    if not any(map(rules.is_entered_by, manifests)):
        message = f"{study.path} holds no run of the study '{rules.study}', nor of one with base: {rules.study}."
        if study.is_named:
            raise InputError(message)
        admissions.notes.append(message)
        return

    planned = read_planned_runs(folder)
    arms = dict.fromkeys([*planned.seeds, *(record.folder.parent.name for record in list_records(folder))])
    try:
        runs = _verified_runs(folder, planned, manifests)
    except KlreproError as error:
        reasons = [str(error).replace(str(folder), str(study.path))]
        for arm in arms:
            admissions.refused[study.path, arm] = RefusedArm(study, arm, reasons, fails=study.is_asked_for)
        return

    for arm in arms:
        own = sorted((run for run in runs if run.manifest.arm == arm), key=lambda run: run.manifest.seed)
        ids = frozenset(run.manifest.run_id for run in own)
        reasons = rules.broken_by(own, planned.seeds.get(arm, []))
        if reasons:
            # An arm that has not begun is known by a run of its study.
            manifest = own[0].manifest if own else manifests[0].model_copy(update={"arm": arm})
            fails = study.is_asked_for and not rules.is_packaged_non_entry(manifest)
            admissions.refused.setdefault((arm, ids, *reasons), RefusedArm(study, arm, reasons, fails))
        elif ids not in admissions.admitted:
            admissions.admitted[ids] = _admitted(study, own, rules, confidence)


def _readable_manifests(folder: Path) -> list[Manifest]:
    """Leaves out a damaged manifest, which the verification will name, unless no other says what the study is."""
    manifests = []
    errors = []
    for record in list_records(folder):
        try:
            manifests.append(record.read_manifest())
        except KlreproError as error:
            errors.append(error)
    if errors and not manifests:
        raise errors[0]
    return manifests


def _verified_runs(folder: Path, planned: PlannedRuns, manifests: Sequence[Manifest]) -> list[RunResult]:
    """Checks the records as `klrepro verify` does. The summary and the reports play no part in a score."""
    if hides_test(folder, (manifest.recipe for manifest in manifests)):  # first, since a fault may quote a score
        raise KlreproError(f"Its test scores are hidden. To end that: klrepro report {folder} --show-test")
    # A run that has not begun refuses its own arm, and not the whole study.
    not_started = [
        {"arm": arm, "seed": seed}
        for arm, seed in planned.runs
        if not RunRecord(folder / run_folder(arm, seed)).exists()
    ]
    try:
        faults = list(record_faults(folder, {"not_started": not_started})) or check_grades(folder, None).faults
        if not faults:
            return read_runs(folder, planned, SCORER_VERSION)
    except KlreproError as error:
        faults = [str(error)]
    except MALFORMED as error:
        faults = [f"{folder} holds a value of the wrong kind ({brief(error)})."]
    raise KlreproError(f"Its study fails verification: {faults[0]}")


def _admitted(study: EnteredStudy, runs: Sequence[RunResult], rules: BenchmarkRules, confidence: float) -> AdmittedArm:
    first = runs[0]
    folder = first.record.study_folder
    exports = []
    for run in runs:
        name = export_name(run.manifest.arm, run.manifest.seed)
        exports.append(_EvaluatedModel(folder, name, run.manifest.run_id, run.manifest.epochs, run.test[-1]))
    start = _EvaluatedModel(folder, START, first.manifest.start_id, 0, first.test[0])
    obstacles = [why_it_cannot_repeat(run.manifest.recipe) for run in runs]
    return AdmittedArm(
        study=study,
        arm=first.manifest.arm,
        label=first.manifest.recipe.label,
        final=ArmScores.at_the_end(study.name_of(first.manifest.arm), runs),
        trained=_mean_scores(exports, rules, confidence),
        untrained=_mean_scores([start], rules, confidence),
        minutes=median(run.history.seconds for run in runs) / 60,
        machines=list(dict.fromkeys(_describe_machine(hardware) for hardware in _hardware_of(runs))),
        cannot_repeat=next(filter(None, obstacles), None),
    )


def _mean_scores(models: Sequence[_EvaluatedModel], rules: BenchmarkRules, confidence: float) -> BenchmarkScores:
    recipe = rules.recipe
    by_seed = [model.test.share("strict") for model in models]
    return BenchmarkScores(
        score=fmean(by_seed),
        interval=accuracy_interval(by_seed, recipe.data.test, confidence),
        pass_at_k=_mean_pass_at(recipe.running.samples, SAMPLED, models),
        transfer=_mean_pass_at(1, recipe.transfer_task, models) if recipe.transfer_task else None,
    )


def _mean_pass_at(k: int, kind: str, models: Sequence[_EvaluatedModel]) -> float | None:
    """Gives pass@k on a further evaluation, or None if a model lacks it. With one answer a problem, it is the score.

    `read_further` also reads every answer leniently, which would double the command's time.
    """
    shares = []
    for model in models:
        stored = StoredEvaluation(model.study_folder, further_name(kind, model.name))
        if not stored.is_of(model.id):
            return None
        note = stored.read_note()
        if note.epoch != model.epoch or note.problems or not 1 <= k <= note.samples:
            return None
        flags_by_problem = defaultdict(list)
        for answer in stored.read_answers():
            flags_by_problem[answer.id].append(strict_share([answer], SCORER_VERSION) == 1)
        shares.append(pass_at(list(flags_by_problem.values()))[str(k)])
    return fmean(shares)


def _hardware_of(runs: Sequence[RunResult]) -> Iterator[UsedHardware]:
    for run in runs:
        yield run.manifest.hardware
        yield from (restart.hardware for restart in run.history.of(RestartEvent) if restart.hardware)


def _describe_machine(hardware: UsedHardware) -> str:
    if hardware.gpus:
        return f"{len(hardware.gpus)} x {hardware.gpus[0].name}"
    return f"{counted(hardware.cores, 'core')} of {hardware.processor}"
