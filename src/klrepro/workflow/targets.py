"""What a file that is asked for, such as results/mini/report.html, says about the study and the run."""

import os
from pathlib import Path

from klrepro.recipe.load import RECIPES
from klrepro.record.store import EVENTS, MANIFEST, METRICS
from klrepro.util.errors import InputError
from klrepro.util.paths import run_folder
from klrepro.util.terminal import errors_as_messages
from klrepro.workflow.scheduling import Invocation
from klrepro.workflow.study import Workflow


def study_of_targets(invocation: Invocation, results: Path) -> dict[str, str]:
    """As --config keys. It undoes `study_folder`."""
    for name, *_ in _places(invocation, results).values():
        study, _, base = name.rpartition("-")
        is_sweep = study and not (RECIPES / f"studies/{name}.yaml").exists()
        return {"study": study, "base": base} if is_sweep else {"study": name}
    return {}


def record_targets(workflow: Workflow, invocation: Invocation) -> dict[str, Path]:
    """For each target that no rule declares, the file to wait for. A target outside the plan is refused.

    For a file of a record that is its run's status file, and for an absolute path the rules' own spelling of it.
    """
    runs, found = {run.folder: run for run in workflow.plan.runs}, {}
    with errors_as_messages():
        for target, (name, *inside) in _places(invocation, workflow.folders.results).items():
            if name != str(workflow.plan.folder):
                raise InputError(f"{target} is not of the study in {workflow.results}. One command runs one study.")
            if (folder := Path(*inside[:2])) not in runs and folder.match(str(run_folder("*", "*"))):
                raise InputError(f"{target} is of a run that is not planned. Add it with --config seeds=N or arms=A,B.")
            if folder in runs and inside[2:] in ([MANIFEST], [METRICS], [EVENTS]):
                found[target] = workflow.run_marker(runs[folder].arm, runs[folder].seed)
            elif Path(target) != (spelt := workflow.folders.results.joinpath(name, *inside)):
                found[target] = spelt
    return found


def files_to_wait_for(workflow: Workflow, invocation: Invocation) -> dict[str, list[Path]]:
    """As `record_targets`, and the unfinished runs for a report that is there already.

    Snakemake makes no missing input of a file that exists, so it would call that report up to date.
    """
    found = {target: [file] for target, file in record_targets(workflow, invocation).items()}
    unfinished = [workflow.run_marker(run.arm, run.seed) for run in workflow.unfinished_runs]
    for target, place in _places(invocation, workflow.folders.results).items():
        file = workflow.folders.results.joinpath(*place)
        if unfinished and file in workflow.reports and file.exists():
            found[target] = [file, *unfinished]
    return found


def _places(invocation: Invocation, results: Path) -> dict[str, tuple[str, ...]]:
    paths = {target: Path(os.path.relpath(target, results)) for target in (*invocation.targets, *invocation.forced)}
    return {target: path.parts for target, path in paths.items() if len(path.parts) > 1 and path.parts[0] != ".."}
