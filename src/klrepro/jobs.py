"""What the workflow's rules run: `python -m klrepro.jobs --config JSON --log FILE JOB`."""

import argparse
import contextlib
import json
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from klrepro.data.models import quiet_hub
from klrepro.data.prepare import prepare_data
from klrepro.data.problems import read_splits, split_file
from klrepro.errors import KlreproError, brief
from klrepro.files import write_atomically, write_json
from klrepro.hardware import detect_machine
from klrepro.recipe.plan import data_folder
from klrepro.request import read_request
from klrepro.review import published_folder, reviewed_folder
from klrepro.scheduling import SCHEDULER_PID, TIME_LIMIT, cause_file, failure_note
from klrepro.terminal import INTERRUPTED, errors_as_messages, printable, say
from klrepro.train.processes import stop_with
from klrepro.train.rehearsal import Rehearsal
from klrepro.train.supervisor import train_run
from klrepro.workflow import Workflow, plan_workflow

Config = dict[str, Any]


def problems(config: Config) -> None:
    workflow = plan_workflow(config)
    data = workflow.plan.recipe.data
    prepare_data(data, data_folder(data), workflow.folders.gsm8k)
    say(f"Prepared {data.train:,} train, {data.dev:,} dev and {data.test:,} test problems ({data.name}).")


def model(config: Config) -> None:
    workflow = plan_workflow(config)
    say(f"Preparing the model {workflow.plan.recipe.model.name}.")
    workflow.prepare_model()


def rehearse(config: Config, arm: str) -> None:
    workflow = plan_workflow(config)
    workflow.refresh_problems()
    Rehearsal(workflow.plan, arm, workflow.folders).perform(workflow.prepare_model(), read_request(config).cluster)
    say(workflow.cost_of_the_rest(detect_machine()))


def train(config: Config, arm: str, seed: str) -> None:
    workflow = plan_workflow(config)
    run = next(run for run in workflow.plan.runs if (run.arm, run.seed) == (arm, int(seed)))
    if workflow.record_of(run).is_finished():
        return
    if TIME_LIMIT in os.environ:
        workflow.check_time_limit(detect_machine(), int(os.environ[TIME_LIMIT]))
    workflow.refresh_problems()
    with _reporting_what_there_is_on_failure(workflow):
        model, cluster = workflow.prepare_model(), read_request(config).cluster
        train_run(workflow.plan, run, model, workflow.folders, workflow.live_target(), cluster=cluster)


def evaluate(config: Config) -> None:
    from klrepro.evaluate.in_study import evaluate_study

    workflow = plan_workflow(config)
    with _reporting_what_there_is_on_failure(workflow):
        evaluate_study(workflow.plan, workflow.folders)


def report(config: Config) -> None:
    workflow = plan_workflow(config)
    say(_write_reports(workflow))
    say(f"The report is {workflow.results / 'report.html'}")


def verify(config: Config) -> None:
    from klrepro.verify.study import describe_verifications, verify_all

    studies = verify_all(reviewed_folder(read_request(config)))
    print(printable(describe_verifications(studies)), flush=True)
    if any(study.faults for study in studies):
        raise KlreproError("The results did not verify.")


def publish(config: Config) -> None:
    from klrepro.share.publish import describe_publication, publish_study

    request = read_request(config)
    found = publish_study(published_folder(request), request.target, share=request.share)
    print(printable(describe_publication(found)), flush=True)


@contextlib.contextmanager
def _reporting_what_there_is_on_failure(workflow: Workflow) -> Iterator[None]:
    try:
        yield
    except Exception:
        with contextlib.suppress(KlreproError, OSError):
            _write_reports(workflow)
        raise


def _write_reports(workflow: Workflow) -> str:
    from klrepro.report.render import headline, write_reports

    folder = data_folder(workflow.plan.recipe.data)
    at_hand = read_splits(folder)["test"] if split_file(folder, "test").exists() else []
    return headline(write_reports(workflow.results, {problem.id: problem.question for problem in at_hand}))


_JOBS: dict[str, Callable[..., None]] = {
    job.__name__: job for job in (problems, model, rehearse, train, evaluate, report, verify, publish)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=json.loads, required=True)
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("job", choices=_JOBS)
    parser.add_argument("arguments", nargs="*")
    options = parser.parse_args()
    # By default torch's idle threads spin for so long that, beside other work, a small model takes ten times the time.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    quiet_hub(progress_bars=options.job == "model")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if scheduler := os.environ.get(SCHEDULER_PID, ""):  # after kill -9 of Snakemake alone, a job would go on unseen
        stop_with(int(scheduler))
    note = failure_note(options.log.parent, scheduler)

    with errors_as_messages():
        cause_file(options.log).unlink(missing_ok=True)
        try:
            _JOBS[options.job](options.config, *options.arguments)
        except KeyboardInterrupt:
            write_atomically(note, str(INTERRUPTED))
            raise
        except Exception as error:
            failure = error if isinstance(error, KlreproError) else KlreproError(f"{brief(error)}\nSee {options.log}")
            with contextlib.suppress(OSError):  # the cause may be a full disk
                write_atomically(options.log, traceback.format_exc())
                write_atomically(note, str(failure.exit_code))
                write_json(cause_file(options.log), {"message": str(failure), "exit_code": failure.exit_code})
            raise failure from None


if __name__ == "__main__":
    main()
