"""A plan for people and for programs, with the claims that it will test."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from textwrap import indent
from typing import Any

from klrepro.machine.hardware import describe_needs
from klrepro.results.claims.protocol import Protocol, load_protocol
from klrepro.results.claims.scope import Setup, find_obstacle
from klrepro.run.plan.estimate import Estimate, one_of_each_arm
from klrepro.run.plan.runs import Plan
from klrepro.spec.own_files import public_recipe
from klrepro.spec.recipe import Recipe
from klrepro.tasks.prepare import first_problem, rows_left_out
from klrepro.tasks.problems import recorded_prompt
from klrepro.util.terminal import duration, printable, table
from klrepro.verl.config.keys import has_verl
from klrepro.verl.config.run import Run

_MAX_SEEDS = 60


@dataclass(frozen=True)
class Prospect:
    """Whether a plan will test a claim, and how likely a clear verdict is."""

    id: str
    tested: bool
    reason: str | None = None
    """Why it is not tested, or why it can get no clear verdict."""
    seeds: int | None = None
    chance_if_true: float | None = None
    """The chance of 'reproduced', if the claim is true."""
    chance_if_false: float | None = None
    """The chance of 'not reproduced', if the claim is false."""
    seeds_for_power: int | None = None
    """The fewest seeds at which chance_if_true reaches the protocol's power."""
    assumptions: str | None = None


def plan_as_object(plan: Plan, estimate: Estimate) -> dict[str, Any]:
    """What `klrepro plan --json` prints."""
    problem = first_problem(plan.recipe.data)
    runs = []
    for run in plan.runs:
        entry = {"arm": run.arm, "seed": run.seed, "steps": run.steps, **run.config.root}
        if not has_verl():
            entry["verl"] = None  # a part of verl's config must not pass for the whole
        runs.append(entry)
    return {
        "study": plan.study,
        "base": plan.base,
        "not_run": plan.not_run,
        "left_out": rows_left_out(plan.recipe.data),
        "example": {"messages": problem.messages, "gold": problem.gold} if problem else None,
        "runs": runs,
        "estimate": asdict(estimate),
        "claims": [asdict(prospect) for prospect in find_prospects(plan)],
    }


def plan_as_text(plan: Plan, estimate: Estimate) -> str:
    data = plan.recipe.data
    lengths = {arm: _describe_length(run) for arm, run in one_of_each_arm(plan.runs).items()}
    methods = {arm: _describe_method(run.recipe) for arm, run in one_of_each_arm(plan.runs).items()}
    lines = [
        f"{plan.title}.",
        f"Model: {plan.recipe.model.name}",
        f"Problems: {data.name}, {data.train:,} train, {data.dev:,} dev, {data.test:,} test",
        *rows_left_out(data),
        f"Needs: {describe_needs(plan.recipe.hardware)}",
        *_example_lines(plan),
        "",
        table(("Arm", "Seed", "Length"), [(run.arm, f"seed {run.seed}", lengths[run.arm]) for run in plan.runs]),
        *(f"{arm}: {method}" for arm, method in methods.items() if method),
        *(f"{arm}  not run: {reason}" for arm, reason in plan.not_run.items()),
        "",
        describe_prospects(plan, find_prospects(plan)),
        "",
        cost_as_text(estimate),
    ]
    if uncounted := _uncounted_work(plan):
        lines.append(f"Time leaves out {' and '.join(uncounted)}.")
    if not has_verl():
        lines.append(
            "verl is not installed, so its own settings were not checked, nor any advantage or loss tried. Cost and scope need none."
        )
    return printable("\n".join(lines))


def cost_as_text(estimate: Estimate) -> str:
    on_gpus = estimate.gpu_memory_gb != 0
    unit = "GPU-hours" if on_gpus else "CPU rank-hours"
    figures = {
        "Runs": f"{estimate.runs}, {estimate.at_once} at a time",
        "Steps": f"{estimate.steps:,}",
        unit: _figure(estimate.device_hours),
        "Wall time": "unknown" if estimate.wall_hours is None else duration(estimate.wall_hours * 3600),
    }
    if on_gpus:
        figures["Memory for each GPU"] = _figure(estimate.gpu_memory_gb, " GB")
    figures["Disk"] = _figure(estimate.disk_gb, " GB")
    lines = [" ".join(f"{name}: {figure}." for name, figure in figures.items())]
    for name, part in (("First, to the verdict", estimate.to_verdict), ("Then the baselines", estimate.baselines)):
        if part:
            cost = f"{_figure(part.device_hours)} {unit}, {duration(part.wall_hours * 3600)}"
            lines.append(f"{name} ({', '.join(part.arms)}; {part.runs} runs): {cost}.")
    return "\n".join([*lines, estimate.basis])


def find_prospects(plan: Plan) -> list[Prospect]:
    """The prospect of every claim that some study can test."""
    protocol = load_protocol()
    seeds = len({run.seed for run in plan.runs})
    prospects = []
    for claim in protocol.assumptions:
        if obstacle := _find_obstacle(plan, claim, protocol):
            prospects.append(Prospect(claim, tested=False, reason=_in_the_future(obstacle)))
        elif plan.recipe.eval_only:
            reason = "The start alone can give 'not reproduced', and never 'reproduced'."
            prospects.append(Prospect(claim, tested=True, reason=reason))
        else:
            prospects.append(_with_chances(protocol, claim, seeds))
    return prospects


def describe_prospects(plan: Plan, prospects: Sequence[Prospect]) -> str:
    """Describes only the claims that this study is for."""
    protocol = load_protocol()
    lines = []
    for prospect in prospects:
        if protocol.scope_of(prospect.id, plan.study).study == plan.study:
            lines += _prospect_lines(prospect, protocol)
    return "\n".join(lines) or "This study tests no claim of the post."


def what_the_start_decides(plan: Plan, strict: float) -> str | None:
    """What the test score before training means for the claim on accuracy, if the plan tests that claim."""
    protocol = load_protocol()
    if _find_obstacle(plan, "accuracy", protocol):
        return None
    from klrepro.results.claims.tolerance import judge_start

    verdict, reason = judge_start(strict, plan.recipe.data.test, protocol)
    if verdict == "not reproduced":
        return f"{reason} The claim 'accuracy' will be NOT REPRODUCED."
    return reason


def _prospect_lines(prospect: Prospect, protocol: Protocol) -> list[str]:
    will = "will" if prospect.tested else "will NOT"
    headline = f"The claim '{prospect.id}' {will} be tested. {prospect.reason or ''}".strip()
    if not prospect.assumptions:
        return [headline]
    chances = (
        f"  Chance of a clear verdict with seeds={prospect.seeds}: {prospect.chance_if_true:.0%} if it is true, "
        f"{prospect.chance_if_false:.0%} if it is false."
    )
    if prospect.seeds_for_power:
        chances += f" {prospect.seeds_for_power} seeds reach {protocol.power:.0%} if it is true."
    return [headline, chances, f"  Assumed: {prospect.assumptions}"]


def _find_obstacle(plan: Plan, claim: str, protocol: Protocol) -> str | None:
    hardware = plan.recipe.hardware
    model = plan.recipe.model.public_name()
    setups = [
        Setup(
            study=plan.study,
            base=plan.base,
            arm=arm,
            model=model,
            recipe=run.recipe,
            changes=run.changes,
            gpus=hardware.ranks if hardware.device == "cuda" else 0,
            prompt=recorded_prompt(run.recipe.data.prompt),
            problems=None,
        )
        for arm, run in one_of_each_arm(plan.runs).items()
    ]
    return find_obstacle(setups, protocol.scope_of(claim, plan.study), protocol)


def _with_chances(protocol: Protocol, claim: str, seeds: int) -> Prospect:
    from klrepro.results.claims.tolerance import chances  # SciPy takes a second, and most plans test no claim

    assumed = protocol.assumptions[claim]
    min_seeds = getattr(protocol, claim).scope.min_seeds
    seeds_for_power = None
    for count in range(min_seeds, _MAX_SEEDS + 1):
        if chances(protocol, claim, assumed.if_true, count).reproduced >= protocol.power:
            seeds_for_power = count
            break
    return Prospect(
        id=claim,
        tested=True,
        reason=f"A clear verdict takes at least {min_seeds} seeds." if seeds < min_seeds else None,
        seeds=seeds,
        chance_if_true=chances(protocol, claim, assumed.if_true, seeds).reproduced,
        chance_if_false=chances(protocol, claim, assumed.if_false, seeds).not_reproduced,
        seeds_for_power=seeds_for_power,
        assumptions=assumed.text.format(**assumed.model_dump(), rate=protocol.collapse.assumed_rate),
    )


def _in_the_future(obstacle: str) -> str:
    return obstacle.replace("was not run", "is not planned").replace("this ran on", "this would run on")


def _example_lines(plan: Plan) -> list[str]:
    problem = first_problem(plan.recipe.data)
    if not problem:
        return []
    lines = [f"{message['role']}: {message['content']}" for message in problem.messages]
    lines.append(f"gold: {problem.gold}")
    return ["", "The first training problem, as the chat template gets it:", indent("\n".join(lines), "  ")]


def _uncounted_work(plan: Plan) -> list[str]:
    """The work that the estimate of the time leaves out."""
    recipe = plan.recipe
    answers_a_problem = recipe.running.samples + (1 if recipe.transfer_task else 0)
    models = 1 + sum(run.steps > 0 for run in plan.runs)  # the starting model and the exports
    answers = answers_a_problem * recipe.data.test * models
    work = []
    if answers:
        work.append(f"up to {answers:,} answers after the runs, for running.samples and running.transfer")
    if recipe.running.baseline_shots and not recipe.eval_only:
        work.append("the few-shot baseline")
    if any(run.verl.filters_groups for run in plan.runs):
        work.append("the further samples that a group filter draws")
    return work


def _figure(value: float | None, unit: str = "") -> str:
    if value is None:
        return "unknown"
    decimals = 0 if value >= 10 else 2
    return f"{value:,.{decimals}f}{unit}"


def _describe_method(recipe: Recipe) -> str:
    """What an arm says of its method beyond the algorithm's name, which for most arms is nothing."""
    public = public_recipe(recipe)
    parts = [
        public.label,
        public.advantage and f"advantage {public.advantage}",
        public.loss and f"loss {public.loss}",
        *(f"{name}={value}" for name, value in public.parameters.items()),
    ]
    return ", ".join(part for part in parts if part)


def _describe_length(run: Run) -> str:
    if run.recipe.eval_only:
        return "evaluation only"
    skips = f"  each epoch skips {run.skipped_each_epoch} problems" if run.skipped_each_epoch else ""
    return f"{run.epochs} epochs  {run.steps} steps{skips}"
