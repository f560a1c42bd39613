"""Released functions that take other arguments than today's do. klrepro.moved leads to them."""

from collections.abc import Callable
from typing import Any

from klrepro.models.prepare import PreparedModel
from klrepro.plan.runs import Plan, Run
from klrepro.share.client import Target
from klrepro.share.live import live_watcher
from klrepro.train.supervisor.run import supervise_run
from klrepro.util.paths import Folders
from klrepro.workflow import jobs
from klrepro.workflow.study import plan_workflow


def _planning_first(job: Callable[..., None]) -> Callable[[dict[str, Any]], None]:
    return lambda config: job(plan_workflow(config))


problems, model, evaluate, report = map(_planning_first, (jobs.problems, jobs.model, jobs.evaluate, jobs.report))


def rehearse(config: dict[str, Any], arm: str) -> None:
    jobs.smoke_test(plan_workflow(config), arm)


def train(config: dict[str, Any], arm: str, seed: str) -> None:
    jobs.train(plan_workflow(config), arm, seed)


def train_run(
    plan: Plan,
    run: Run,
    model: PreparedModel,
    folders: Folders,
    live: Target | None = None,
    *,
    cluster: str | None = None,
    is_rehearsal: bool = False,
) -> None:
    supervise_run(plan, run, model, folders, live_watcher(live), cluster=cluster, is_smoke_test=is_rehearsal)
