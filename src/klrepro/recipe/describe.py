"""A plan, for people and for programs."""

from dataclasses import asdict
from typing import Any

from klrepro.hardware import describe_needs
from klrepro.recipe.estimate import estimate_cost
from klrepro.recipe.plan import Plan, Run
from klrepro.terminal import printable


def plan_as_object(plan: Plan) -> dict[str, Any]:
    return {
        "study": plan.study,
        "base": plan.base,
        "not_run": plan.not_run,
        "runs": [{"arm": run.arm, "seed": run.seed, "steps": run.steps, **run.config} for run in plan.runs],
        "estimate": asdict(estimate_cost(plan)),
    }


def plan_as_text(plan: Plan) -> str:
    recipe, data, estimate = plan.recipe, plan.recipe.data, estimate_cost(plan)
    width = max(map(len, [*(run.arm for run in plan.runs), *plan.not_run]))
    hours, disk = ("unknown" if value is None else f"{value:g}" for value in (estimate.gpu_hours, estimate.disk_gb))
    lines = [
        f"{plan.title}.",
        f"Model: {recipe.model.name}",
        f"Problems: {data.name}, {data.train:,} train, {data.dev:,} dev, {data.test:,} test",
        f"Needs: {describe_needs(recipe.hardware)}",
        "",
        *(f"  {run.arm:{width}}  {_size(run)}" for run in plan.runs),
        *(f"  {arm:{width}}  not run: {reason}" for arm, reason in plan.not_run.items()),
        "",
        f"GPU-hours: {hours}. Disk in GB: {disk}.",
        estimate.basis,
    ]
    return printable("\n".join(lines))


def _size(run: Run) -> str:
    skips = f"  each epoch skips {run.skipped_each_epoch} problems" if run.skipped_each_epoch else ""
    return f"seed {run.seed}  {run.epochs} epochs  {run.steps} steps{skips}"
