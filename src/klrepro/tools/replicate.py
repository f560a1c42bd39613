"""`klrepro replicate`: trains a stored run again, and says how the two compare."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

from klrepro.machine.arithmetic import arithmetic_of, use_arithmetic_of
from klrepro.machine.hardware import describe_needs, detect_machine
from klrepro.machine.software import require_training
from klrepro.models.prepare import prepare_model
from klrepro.record.archive import opened
from klrepro.record.manifest import Manifest
from klrepro.record.scores import SCORES, Scored
from klrepro.record.store import CODE, RunRecord
from klrepro.record.study_folder import find_records
from klrepro.results.analysis.runs import run_faults
from klrepro.run.plan.runs import Plan, check_run
from klrepro.run.supervisor.run import supervise_run
from klrepro.spec.load import flatten
from klrepro.spec.lookup import checksum_of_code, own_function
from klrepro.spec.own_files import (
    anchored,
    checksums_in,
    is_python_file,
    names_code_for_verl,
    own_algorithm,
    with_checksums,
)
from klrepro.spec.recipe import TINY_MODEL, Recipe
from klrepro.spec.reward_terms import parse_reward, write_reward
from klrepro.tasks.prepare import data_folder, prepare_data
from klrepro.tools.run_differences import Difference, Trace, first_difference, setup_differences
from klrepro.util.errors import InputError
from klrepro.util.files import digest_of_value, visible, write_atomically
from klrepro.util.paths import Folders
from klrepro.util.terminal import say, table
from klrepro.verl.algorithm_trial import try_algorithms
from klrepro.verl.config.run import Run


@dataclass(frozen=True)
class ReplicateOptions:
    folder: Path
    arm: str | None = None
    seed: int | None = None
    model: Path | None = None
    files: Path = Path()
    trusts_code: bool = False
    folders: Folders = field(default_factory=Folders)


@dataclass(frozen=True)
class ScoresAtStep:
    """Both runs' test scores, by today's scorer. A run that was not evaluated at that step has None."""

    step: int
    stored: dict[str, float] | None
    new: dict[str, float] | None


@dataclass(frozen=True)
class Replication:
    study: str
    arm: str
    seed: int
    identical: bool
    cannot_repeat: str | None
    """Why the same bits were not to be expected."""
    steps: int
    answers: int
    first_difference: Difference | None
    setup_differences: list[str]
    scores: list[ScoresAtStep]
    record: str
    """The folder of the new run's record."""

    @property
    def ok(self) -> bool:
        return self.identical or bool(self.cannot_repeat)


def replicate(request: ReplicateOptions) -> Replication:
    require_training()
    with opened(request.folder) as folder, tempfile.TemporaryDirectory() as temporary:
        stored = choose_record(folder, request.arm, request.seed)
        manifest = stored.read_manifest()
        Trace.of(stored)  # a damaged record is refused before anything is trained
        if faults := list(run_faults(stored, manifest, stored.history())):
            raise InputError(faults[0])
        code = code_named_by(manifest.recipe)
        if code and not request.trusts_code:
            place = f"Its files are in {stored.folder / CODE}. " if (stored.folder / CODE).exists() else ""
            raise InputError(
                f"These settings of the record can run code: {'; '.join(code)}\n{place}To allow it, pass --trust."
            )
        with _carried_code(stored, Path(temporary)) as carried:
            run = run_to_repeat(manifest, request.model, request.files, carried)
            say(f"Training {manifest.arm} seed {manifest.seed} of the study '{manifest.study}' again.")
            return compare_records(stored, _train(run, manifest, request.folders))


def choose_record(folder: Path, arm: str | None, seed: int | None) -> RunRecord:
    """Picks a run from its own folder or its study's. Of several that match, it takes the first of the lowest seed."""
    records = [RunRecord(folder)] if RunRecord(folder).exists() else find_records(folder)
    if not records:
        raise InputError(f"{folder} holds no run. Name the folder of one run or of one study, or a study's archive.")
    runs = sorted(((record.read_manifest(), record) for record in records), key=lambda run: run[0].seed)
    for manifest, record in runs:
        if arm in (None, manifest.arm) and seed in (None, manifest.seed):
            if manifest.status == "unfinished":
                raise InputError(f"{manifest.arm} seed {manifest.seed} has not ended, so there is nothing to compare.")
            return record
    arms = sorted({manifest.arm for manifest, _ in runs})
    seeds = sorted({manifest.seed for manifest, _ in runs})
    raise InputError(
        f"{folder} has no such run. Its arms are {', '.join(arms)}, and its seeds {', '.join(map(str, seeds))}."
    )


def code_named_by(recipe: Recipe) -> list[str]:
    """The settings through which a record could run code. verl imports and calls what a text names."""
    named = []
    if any(term.file for term in parse_reward(recipe.reward)):
        named.append(f"reward={recipe.reward}")
    named += [f"{key}={function}" for key, function in own_algorithm(recipe).items()]
    if own_function(recipe.data.grader):
        named.append(f"data.grader={recipe.data.grader}")
    for key, value in flatten(recipe.verl):
        if not isinstance(value, int | float) or "trust_remote_code" in key:
            named.append(f"verl.{key}={value}")
    return named


def run_to_repeat(manifest: Manifest, model: Path | None, files: Path, carried: Path | None = None) -> Run:
    """The run that a manifest describes. It has no paths, so `model` and `files` say where a user's own ones are.

    Code that `files` lacks, or has in another version, is taken from `carried`, a copy of the record's.
    """
    stored = manifest.recipe
    arithmetic_of(stored)  # refuses portable arithmetic on a processor that cannot give it
    values = stored.model_dump()
    values["model"] |= _model_settings(manifest, model)
    values["running"] |= {"keep_checkpoints": False, "profile_steps": []}
    if stored.hardware.device == "cpu" and not stored.running.threads:  # the run took all that its machine had
        values["running"]["threads"] = max(1, manifest.hardware.cores // stored.hardware.ranks)

    naming_files = {f"data.{key}": values["data"][key] for key in ("source", "test_source", "grader")}
    naming_files |= {key: values[key] for key in ("reward", "advantage", "loss")}
    naming_files |= {f"verl.{key}": value for key, value in stored.verl.items()}
    located = anchored(naming_files, files)
    if carried:
        located |= _from_the_record(stored, located, carried)
    for key, value in located.items():
        section, _, name = key.partition(".")
        if name:
            values[section][name] = value
        else:
            values[key] = value
    recipe = with_checksums(Recipe.model_validate(values))
    _check_same_files(stored, recipe, files)
    return Run(manifest.arm, manifest.seed, recipe, manifest.changes, manifest.settings)


def compare_records(stored: RunRecord, new: RunRecord) -> Replication:
    manifest = stored.read_manifest()
    recipe = manifest.recipe
    old = Trace.of(stored)
    now = Trace.of(new)
    difference = first_difference(old, now)
    steps = [] if recipe.running.hide_test else sorted({*old.answers, *now.answers})
    return Replication(
        study=manifest.study,
        arm=manifest.arm,
        seed=manifest.seed,
        identical=difference is None,
        cannot_repeat=why_it_cannot_repeat(recipe),
        steps=len(old.figures),
        answers=old.answer_count,
        first_difference=difference,
        setup_differences=list(setup_differences(stored, new)),
        scores=[ScoresAtStep(step, _scores(old, step), _scores(now, step)) for step in steps],
        record=str(new.folder),
    )


def describe_replication(replication: Replication) -> str:
    lines = _verdict_lines(replication)
    if not replication.identical and replication.scores:
        rows = [
            [f"step {scores.step}", _cell("stored", scores.stored), _cell("new", scores.new)]
            for scores in replication.scores
        ]
        lines += ["On the test problems:", table(("When", "Stored", "New"), rows)]
    if replication.setup_differences:
        lines.append("What differs in the setup:")
        lines += [f"  {difference}" for difference in replication.setup_differences]
    elif not replication.identical:
        lines.append("The records show no difference in the setup.")
    lines.append(f"The new record is {replication.record}")
    return "\n".join(lines)


def _verdict_lines(replication: Replication) -> list[str]:
    run = f"{replication.arm} seed {replication.seed} of the study '{replication.study}'"
    difference = replication.first_difference
    if difference is None:
        answers = f"the same {replication.answers:,} answers"
        return [f"Identical: {run} gave {answers}, and the same losses in {replication.steps} steps."]
    excuse = replication.cannot_repeat
    return [
        f"This run was not expected to repeat. {excuse}" if excuse else "DIFFERENT.",
        f"The two runs of {run} part at step {difference.step}, in {difference.what}.",
        f"  stored: {difference.stored!r}",
        f"  new:    {difference.new!r}",
    ]


def why_it_cannot_repeat(recipe: Recipe) -> str | None:
    if recipe.hardware.device == "cuda":
        return "It ran on GPUs, which add in no fixed order."
    if recipe.arithmetic != "portable":
        return "It had native arithmetic, which repeats only on the same kind of processor, with the same software."
    # Several ranks join their gradients' norms with MKL's square root, whose last bit depends on the processor.
    if recipe.dtype != "float32" or recipe.rollout_engine != "torch" or recipe.hardware.ranks != 1:
        return "Portable arithmetic holds only in float32, with our own decoder and one rank."
    return None


def _model_settings(manifest: Manifest, folder: Path | None) -> dict[str, str]:
    """What the recipe's model section needs, to find the very model that the run started from."""
    is_local = manifest.model.name.startswith("local/")
    if is_local and not folder:
        raise InputError(f"The run started from a model's folder, {manifest.model.name}. Name it with --model.")
    if folder and not is_local:
        raise InputError(f"The run started from {manifest.model.name}, which is found by its name. Leave out --model.")
    if folder:
        return {"name": str(folder.absolute())}
    return {} if manifest.model.name == TINY_MODEL else {"revision": manifest.model.revision}


@contextmanager
def _carried_code(stored: RunRecord, folder: Path) -> Iterator[Path]:
    """Copies the record's code, so that running it leaves nothing there. verl finds its plug-ins within the block."""
    for path in visible(stored.folder, f"{CODE}/**/*.py"):
        write_atomically(folder / path.relative_to(stored.folder / CODE), path.read_bytes())
    variables = {}
    if (folder / "plug-ins").exists():
        search_path = [str(folder / "plug-ins"), os.environ.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(entry for entry in search_path if entry)
    with mock.patch.dict(os.environ, variables):
        yield folder


def _from_the_record(stored: Recipe, located: dict[str, Any], carried: Path) -> dict[str, Any]:
    """The settings that name the record's copies. The user's own files go first, since they may read others nearby."""
    settings: dict[str, Any] = {}
    checksums = checksums_in(stored)

    def takes_the_copy(kind: str, files: list[Path]) -> bool:
        is_at_hand = all(file.is_file() for file in files) and checksum_of_code(files, kind) == checksums[kind]
        return (carried / kind).exists() and not is_at_hand

    for key, kind in (("advantage", "advantage"), ("loss", "loss"), ("data.grader", "grader")):
        function = own_function(located[key] or "")
        if function and takes_the_copy(kind, [function.file]):
            settings[key] = f"{carried / kind / function.file.name}:{function.name}"
    terms = parse_reward(located["reward"])
    if takes_the_copy("reward", [term.file for term in terms if term.file]):
        settings["reward"] = write_reward(terms, lambda file: carried / "reward" / file.name)
    for key, value in located.items():
        if key.startswith("verl.") and is_python_file(key, value):
            script = Path(value.removeprefix("file://"))
            copy = carried / "plug-ins" / script.name
            if copy.is_file() and not _is_same_code(script, copy):
                settings[key] = str(copy)
    return settings


def _is_same_code(file: Path, other: Path) -> bool:
    return file.is_file() and checksum_of_code([file], "verl") == checksum_of_code([other], "verl")


def _check_same_files(stored: Recipe, here: Recipe, files: Path) -> None:
    checksums = checksums_in(stored)
    if names_code_for_verl(stored) and not stored.verl_sha256:  # there is none to compare with
        del checksums["plug-ins"]
    for kind, then in checksums.items():
        if then != checksums_in(here)[kind]:
            advice = "Name the folder of those with --files."
            if kind == "plug-ins":
                advice += " If the run had VERL_USE_EXTERNAL_MODULES, set that too."
            raise InputError(
                f"The files of the {kind} in {files.absolute()} are not those that the run had, and neither are any "
                f"in its record. {advice}"
            )


def _train(run: Run, stored: Manifest, folders: Folders) -> RunRecord:
    """Trains the run, or continues an interrupted try. All of it stays under scratch, since it is no further seed."""
    recipe = run.recipe
    machine = detect_machine()
    if not machine.fits(recipe.hardware):
        raise InputError(f"The run needs {describe_needs(recipe.hardware)}. This machine has {machine.describe()}.")
    check_run(run)
    try_algorithms([run])
    use_arithmetic_of(recipe)
    place = folders.scratch / "replicas" / digest_of_value([stored.run_id, run.config.root])[:12]
    plan = Plan("replica", base=None, purpose=stored.purpose, runs=[run], not_run={})
    replica_folders = replace(folders, results=place / "results", scratch=place / "scratch")
    record = RunRecord(plan.record_folder(run, replica_folders))
    if record.is_finished():  # by an earlier command, perhaps with other code
        shutil.rmtree(place)
    prepare_data(recipe.data, data_folder(recipe.data), folders.of_task(recipe.data.name))
    supervise_run(plan, run, prepare_model(recipe.model, say, arithmetic_of(recipe)), replica_folders)
    return record


def _scores(trace: Trace, step: int) -> dict[str, float] | None:
    if step not in trace.answers:
        return None
    scored = Scored.of(trace.answers[step]["test"])
    return {score: scored.share(score) for score in SCORES}


def _cell(name: str, scores: dict[str, float] | None) -> str:
    if not scores:
        return f"{name}: none"
    return f"{name}: " + ", ".join(f"{score} {share:.1%}" for score, share in scores.items())
