"""What an arm's KL term does: whether it holds the policy near the reference, and whether KL settles at its target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from klrepro.record.history import series, steps_in_phase
from klrepro.results.analysis.runs import RunResult
from klrepro.results.analysis.training import if_finite
from klrepro.results.claims.protocol import Protocol
from klrepro.results.statistics import Interval, mean_interval
from klrepro.spec.recipe import Effect
from klrepro.spec.schedules import is_near_target
from klrepro.verl.config.resolved import VerlConfig
from klrepro.verl.config.sameness import recipe_differences
from klrepro.verl.metrics import COMMON_KL, KL_COEFFICIENT, REFERENCE_KL

_ESTIMATOR_NAMES = {"low_var_kl": "k3", "kl": "k1", "mse": "k2"}
_SHARE_TO_SETTLE = 0.8
_SHARED_WITH_THE_CONTROL = {"algorithm", "advantage", "loss", "actor.lr"}


@dataclass(frozen=True)
class KlTerm:
    estimator: str
    placement: str
    coef: float
    is_the_posts_kind: bool
    """Whether it has the post's estimator and placement."""
    times_the_posts: float
    """Its starting coefficient over the post's."""

    @classmethod
    def of(cls, run: RunResult, protocol: Protocol) -> "KlTerm":
        kl = run.manifest.recipe.kl
        post = protocol.recipe
        estimator = _usual_name(kl.estimator)
        return cls(
            estimator=estimator,
            placement=kl.placement,
            coef=kl.coef,
            is_the_posts_kind=estimator == _usual_name(post["kl.estimator"]) and kl.placement == post["kl.placement"],
            times_the_posts=kl.coef / post["kl.coef"],
        )


@dataclass(frozen=True)
class KlPull:
    """An arm's KL to the reference, beside that of an arm without a KL term."""

    arm: str
    term: KlTerm
    kl: float | None
    """The mean KL to the reference over the last epoch, by k3."""
    against: str | None
    """An arm without a KL term that has the same algorithm and learning rate."""
    seeds: int
    """The number of seeds that the two arms share."""
    difference: float | None
    interval: Interval | None


@dataclass(frozen=True)
class LateSteps:
    """The second half of one run's adaptive steps."""

    kl: float
    coefficient: float
    steps: int
    near_target: int
    """The steps on which KL was so near the target that the controller was not saturated."""


@dataclass(frozen=True)
class Settling:
    """Where KL and its coefficient stand over the second half of the adaptive steps.

    KL is by the arm's own estimator, which the controller reads.
    """

    arm: str
    target: float
    kl: float
    interval: Interval | None
    coefficient: float
    runs: list[LateSteps]

    @property
    def settled(self) -> int:
        """The number of runs that stayed near the target. A mean near it would not do, since KL may swing about it."""
        return sum(run.near_target >= _SHARE_TO_SETTLE * run.steps for run in self.runs)


def kl_pulls(arms: Mapping[str, Sequence[RunResult]], protocol: Protocol) -> list[KlPull]:
    pulls = []
    for arm, runs in arms.items():
        control = _find_control(runs[0], arms)
        kl_by_seed = _kl_by_seed(runs)
        control_kl = _kl_by_seed(arms[control]) if control else {}
        differences = [kl - control_kl[seed] for seed, kl in kl_by_seed.items() if seed in control_kl]
        pulls.append(
            KlPull(
                arm=arm,
                term=KlTerm.of(runs[0], protocol),
                kl=fmean(kl_by_seed.values()) if kl_by_seed else None,
                against=control,
                seeds=len(differences),
                difference=fmean(differences) if differences else None,
                interval=mean_interval(differences, protocol.confidence),
            )
        )
    return pulls


def last_epoch_kl(run: RunResult) -> float | None:
    return if_finite(fmean, series(run.steps, COMMON_KL)[-run.steps_per_epoch :])


def settling_by_arm(arms: Mapping[str, Sequence[RunResult]], confidence: float) -> list[Settling]:
    """Leaves out an arm without a controller, and a run that has no adaptive step with a finite KL."""
    settlings = []
    for arm, runs in arms.items():
        controller = VerlConfig.of(runs[0].manifest).kl_controller
        if not controller.coef:
            continue
        by_run = [_late_steps(run, controller.target) for run in runs]
        late = [steps for steps in by_run if steps]
        if not late:
            continue
        kls = [steps.kl for steps in late]
        settlings.append(
            Settling(
                arm=arm,
                target=controller.target,
                kl=fmean(kls),
                interval=mean_interval(kls, confidence),
                coefficient=fmean(steps.coefficient for steps in late),
                runs=late,
            )
        )
    return settlings


def _usual_name(estimator: str) -> str:
    return _ESTIMATOR_NAMES.get(estimator, estimator)


def _find_control(run: RunResult, arms: Mapping[str, Sequence[RunResult]]) -> str | None:
    """Finds the first arm without a KL term that a run with one can be held against."""
    recipe = run.manifest.recipe
    if recipe.kl.placement == "none":
        return None
    for arm, runs in arms.items():
        other = runs[0].manifest.recipe
        if other.kl.placement != "none":
            continue
        if _SHARED_WITH_THE_CONTROL.isdisjoint(recipe_differences(recipe, other, Effect.MATHS)):
            return arm
    return None


def _kl_by_seed(runs: Sequence[RunResult]) -> dict[int, float]:
    by_seed = {run.manifest.seed: last_epoch_kl(run) for run in runs}
    return {seed: kl for seed, kl in by_seed.items() if kl is not None}


def _late_steps(run: RunResult, target: float) -> LateSteps | None:
    adaptive = steps_in_phase(run.steps, "stable")
    second_half = adaptive[len(adaptive) // 2 :]
    kls = series(second_half, REFERENCE_KL)
    kl = if_finite(fmean, kls)
    coefficient = if_finite(fmean, series(second_half, KL_COEFFICIENT))
    if kl is None or coefficient is None:
        return None
    return LateSteps(kl, coefficient, len(kls), near_target=sum(is_near_target(each, target) for each in kls))
