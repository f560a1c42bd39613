"""The workflow's two uses of evaluation: the starting model with examples, and each exported actor again."""

import contextlib
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from klrepro.evaluate.answering import Evaluation, TooLongError, answer_problems
from klrepro.generation.engines import VllmEngine
from klrepro.machine.hardware import Gpu, detect_machine
from klrepro.machine.leases import lease_any
from klrepro.machine.processes import die_with_parent
from klrepro.models.prepare import PreparedModel
from klrepro.plan.runs import Plan, Run, data_folder
from klrepro.recipe.schema import Running
from klrepro.record.answers import Answer
from klrepro.record.evaluations import BASELINE, Note, StoredEvaluation, export_name
from klrepro.record.scratch import Scratch
from klrepro.record.store import RunRecord
from klrepro.record.study_model import prepare_study_model
from klrepro.tasks.problems import Problem, read_splits
from klrepro.util.digests import digest_of_value
from klrepro.util.paths import Folders
from klrepro.util.terminal import say, teller

MAX_BASELINE_SHOTS = Running.model_fields["baseline_shots"].default


def evaluate_study(plan: Plan, folders: Folders) -> None:
    """Does only what has not been done."""
    _evaluate_baseline(plan, folders)
    for run in plan.runs:
        reevaluate_export(plan, run, folders)


def _evaluate_baseline(plan: Plan, folders: Folders) -> None:
    run, results = plan.runs[0], folders.results / plan.folder
    start_id = RunRecord(plan.record_folder(run, folders)).read_manifest().start_id
    stored = StoredEvaluation(results, BASELINE)
    if stored.is_of(start_id) or not run.recipe.running.baseline_shots:
        return
    label, model = "few-shot baseline", prepare_study_model(run.recipe.model, results, say)
    for shots in range(run.recipe.running.baseline_shots, 0, -1):
        with contextlib.suppress(TooLongError):
            return _evaluate(label, run, model, shots, stored, (start_id, 0), folders.scratch / plan.folder)
    teller(label)("not evaluated: no example fits the model's context.")


def reevaluate_export(plan: Plan, run: Run, folders: Folders) -> None:
    results, label = folders.results / plan.folder, f"export of {run.arm} seed {run.seed}"
    record = RunRecord(plan.record_folder(run, folders))
    stored = StoredEvaluation(results, export_name(run.arm, run.seed))
    run_id, history = record.read_manifest().run_id, record.history()
    scratch, export = Scratch(plan.scratch_folder(run, folders) / run_id), history.last("export")
    epochs = [event["epoch"] for event in history.of("evaluation") if export and event["step"] == export["step"]]
    if stored.is_of(run_id) or run.recipe.eval_only:
        return
    if not (epochs and export and export["finite"] and scratch.export.exists()):
        return teller(label)(f"not evaluated again: {scratch.export} holds no finite weights of an evaluated epoch.")
    model = PreparedModel(scratch.export, run_id)
    _evaluate(label, run, model, run.recipe.data.shots, stored, (run_id, epochs[0]), scratch.folder)


def _evaluate(
    label: str, run: Run, model: PreparedModel, shots: int, stored: StoredEvaluation, of: tuple[str, int], scratch: Path
) -> None:
    splits, tell = read_splits(data_folder(run.recipe.data)), teller(label)
    examples = [*splits["train"][0].examples, *splits["train"]][:shots]
    with lease_any(detect_machine().able_gpus(run.recipe.hardware), tell) as gpu:
        evaluation = as_in_training(run, model, splits["test"], examples, gpu)
        answers = answer_in_study(evaluation, scratch, tell)
    stored.write(Note(of=of[0], epoch=of[1], shots=len(evaluation.examples), engine=evaluation.engine), answers)


def as_in_training(
    run: Run, model: PreparedModel, problems: Sequence[Problem], examples: Sequence[Problem], gpu: Gpu | None
) -> Evaluation:
    return Evaluation(
        model=model,
        problems=problems,
        examples=examples,
        max_tokens=run.verl["data"]["max_response_length"],
        stop_tokens=run.recipe.model.stop_tokens,
        gpu=gpu,
        vllm_on_cpu=run.recipe.rollout_engine == "vllm" and not gpu,
        dtype=run.recipe.dtype,
    )


def answer_in_study(evaluation: Evaluation, scratch: Path, tell: Callable[[str], None]) -> list[Answer]:
    progress = scratch / "evaluations" / f"{digest_of_value([evaluation.settings, evaluation.dtype])[:12]}.jsonl"
    answer = _answer_in_a_new_process if evaluation.engine == VllmEngine.name else answer_problems
    return answer(evaluation, progress, tell)


def _answer_in_a_new_process(evaluation: Evaluation, progress: Path, tell: Callable[[str], None]) -> list[Answer]:
    """vLLM gives its memory back only when its process ends."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=die_with_parent)
    try:
        return pool.submit(answer_problems, evaluation, progress, tell).result()
    except KeyboardInterrupt:
        for process in multiprocessing.active_children():  # or the pool would wait for all the answers
            process.kill()
        raise
    finally:
        pool.shutdown()
