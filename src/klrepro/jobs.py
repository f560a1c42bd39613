"""What the workflow's rules run: `python -m klrepro.jobs --config JSON --log FILE JOB`."""

import argparse
import contextlib
import json
import os
import traceback
from pathlib import Path

from klrepro.data.models import prepare_model
from klrepro.data.prepare import prepare_data
from klrepro.errors import KlreproError, brief
from klrepro.files import write_atomically
from klrepro.recipe.plan import data_folder
from klrepro.record.store import RunRecord
from klrepro.terminal import INTERRUPTED, errors_as_messages, say
from klrepro.train.supervisor import train_run
from klrepro.workflow import Workflow, plan_workflow

_QUIET_HUB = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "TRANSFORMERS_VERBOSITY": "error"}


def problems(workflow: Workflow) -> None:
    data = workflow.plan.recipe.data
    prepare_data(data, data_folder(data), workflow.folders.gsm8k)
    say(f"Prepared {data.train:,} train, {data.dev:,} dev and {data.test:,} test problems ({data.name}).")


def model(workflow: Workflow) -> None:
    say(f"Preparing the model {workflow.plan.recipe.model.name}.")
    prepare_model(workflow.plan.recipe.model, say)


def train(workflow: Workflow, arm: str, seed: str) -> None:
    run = next(run for run in workflow.plan.runs if (run.arm, run.seed) == (arm, int(seed)))
    if not RunRecord(workflow.results / run.folder).is_finished():
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # the model job has done the download
        train_run(workflow.plan, run, prepare_model(run.recipe.model, say), workflow.folders)


def report(workflow: Workflow) -> None:
    from klrepro.report.render import headline, write_reports

    say(headline(write_reports(workflow.results)))
    say(f"The report is {workflow.results / 'report.html'}")


_JOBS = {"problems": problems, "model": model, "train": train, "report": report}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=json.loads, required=True)
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("job", choices=_JOBS)
    parser.add_argument("arguments", nargs="*")
    options = parser.parse_args()
    os.environ.update(_QUIET_HUB)

    with errors_as_messages():
        workflow = plan_workflow(options.config)
        try:
            _JOBS[options.job](workflow, *options.arguments)  # type: ignore[operator]
        except KeyboardInterrupt:
            write_atomically(workflow.failure_note, str(INTERRUPTED))
            raise
        except Exception as error:
            failure = error if isinstance(error, KlreproError) else KlreproError(f"{brief(error)}\nSee {options.log}")
            with contextlib.suppress(OSError):  # the cause may be a full disk
                write_atomically(options.log, traceback.format_exc())
                write_atomically(workflow.failure_note, str(failure.exit_code))
            raise failure from None


if __name__ == "__main__":
    main()
