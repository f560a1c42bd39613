"""Before any cost: which claims a plan will test, and its chance of a clear verdict on each."""

from collections.abc import Sequence
from dataclasses import dataclass

from klrepro.plan.estimate import one_of_each_arm
from klrepro.plan.runs import Plan
from klrepro.protocol.rules import Protocol, load_protocol
from klrepro.protocol.scope import Setup, find_obstacle
from klrepro.tasks.prompts import recorded_prompt

_MAX_SEEDS = 60


@dataclass(frozen=True)
class Prospect:
    id: str
    tested: bool
    reason: str | None = None
    """Why it is not tested, or why it can get no clear verdict."""
    seeds: int | None = None
    chance_if_true: float | None = None
    """Of 'reproduced'; likewise chance_if_false, of 'not reproduced'."""
    chance_if_false: float | None = None
    seeds_for_power: int | None = None
    """The fewest at which chance_if_true reaches the protocol's power."""
    assumptions: str | None = None


def find_prospects(plan: Plan) -> list[Prospect]:
    """For every claim that some study can test."""
    protocol, seeds = load_protocol(), len({run.seed for run in plan.runs})
    prospects = []
    for id in protocol.assumptions:
        if obstacle := _find_obstacle(plan, id, protocol):
            prospects.append(Prospect(id, False, _in_the_future(obstacle)))
        elif plan.recipe.eval_only:
            prospects.append(Prospect(id, True, "The start alone can give 'not reproduced', and never 'reproduced'."))
        else:
            prospects.append(_with_chances(protocol, id, seeds))
    return prospects


def describe_prospects(plan: Plan, prospects: Sequence[Prospect]) -> str:
    """Only the claims that this study is for."""
    protocol, lines = load_protocol(), []
    for each in prospects:
        if protocol.scope_of(each.id, plan.study).study != plan.study:
            continue
        lines.append(
            f"The claim '{each.id}' will {'' if each.tested else 'NOT '}be tested. {each.reason or ''}".strip()
        )
        if each.assumptions:
            enough = f" {each.seeds_for_power} seeds reach {protocol.power:.0%} if it is true."
            lines.append(
                f"  Chance of a clear verdict with seeds={each.seeds}: {each.chance_if_true:.0%} if it is true, "
                f"{each.chance_if_false:.0%} if it is false.{enough * bool(each.seeds_for_power)}"
            )
            lines.append(f"  Assumed: {each.assumptions}")
    return "\n".join(lines) or "This study tests no claim of the post."


def what_the_start_decides(plan: Plan, strict: float) -> str | None:
    """`strict` is the test score before training. None unless the plan tests the claim on accuracy."""
    if _find_obstacle(plan, "accuracy", protocol := load_protocol()):
        return None
    from klrepro.protocol.tolerance import judge_start

    verdict, reason = judge_start(strict, plan.recipe.data.test, protocol)
    return reason + " The claim 'accuracy' will be NOT REPRODUCED." * (verdict == "not reproduced")


def _find_obstacle(plan: Plan, claim: str, protocol: Protocol) -> str | None:
    gpus = plan.recipe.hardware.ranks * (plan.recipe.hardware.device == "cuda")
    model = plan.recipe.model.public_name()
    setups = [
        Setup(
            plan.study,
            plan.base,
            arm,
            model,
            run.recipe,
            run.changes,
            gpus,
            recorded_prompt(run.recipe.data.prompt),
            None,
        )
        for arm, run in one_of_each_arm(plan.runs).items()
    ]
    return find_obstacle(setups, protocol.scope_of(claim, plan.study), protocol)


def _with_chances(protocol: Protocol, id: str, seeds: int) -> Prospect:
    from klrepro.protocol.chances import chances  # SciPy takes a second, and most plans test no claim

    assumed, least = protocol.assumptions[id], getattr(protocol, id).scope.min_seeds
    enough = (
        count
        for count in range(least, _MAX_SEEDS + 1)
        if chances(protocol, id, assumed.if_true, count).reproduced >= protocol.power
    )
    return Prospect(
        id=id,
        tested=True,
        reason=f"A clear verdict takes at least {least} seeds." if seeds < least else None,
        seeds=seeds,
        chance_if_true=chances(protocol, id, assumed.if_true, seeds).reproduced,
        chance_if_false=chances(protocol, id, assumed.if_false, seeds).not_reproduced,
        seeds_for_power=next(enough, None),
        assumptions=assumed.text.format(**assumed.model_dump(), rate=protocol.collapse.assumed_rate),
    )


def _in_the_future(obstacle: str) -> str:
    return obstacle.replace("was not run", "is not planned").replace("this ran on", "this would run on")
