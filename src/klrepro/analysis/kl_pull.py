"""Whether an arm's KL term holds the policy nearer to the reference than no term does."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from klrepro.analysis.results import RunResult
from klrepro.protocol.intervals import Interval, mean_interval
from klrepro.protocol.rules import Protocol
from klrepro.record.history import COMMON_KL, series

_OTHER_NAMES = {"low_var_kl": "k3", "kl": "k1", "mse": "k2"}


@dataclass(frozen=True)
class KlTerm:
    estimator: str
    placement: str
    coef: float
    is_the_posts_kind: bool
    """It has the post's estimator and placement."""
    times_the_posts: float
    """Its starting coefficient over the post's."""

    @classmethod
    def of(cls, run: RunResult, protocol: Protocol) -> "KlTerm":
        kl, post = run.manifest.config["recipe"]["kl"], protocol.recipe
        own, posts = (_OTHER_NAMES.get(name, name) for name in (kl["estimator"], post["kl.estimator"]))
        is_the_posts_kind = (own, kl["placement"]) == (posts, post["kl.placement"])
        return cls(own, kl["placement"], kl["coef"], is_the_posts_kind, kl["coef"] / post["kl.coef"])


@dataclass(frozen=True)
class KlPull:
    arm: str
    term: KlTerm
    kl: float | None
    """To the reference, by k3, over the last epoch."""
    against: str | None
    """An arm without a KL term that has the same algorithm and learning rate."""
    seeds: int
    """That it shares with that arm."""
    difference: float | None
    interval: Interval | None


def last_epoch_kl(run: RunResult) -> float | None:
    kl = series(run.steps, COMMON_KL)[-max(1, run.manifest.steps // max(1, run.manifest.epochs)) :]
    return fmean(kl) if kl and all(map(math.isfinite, kl)) else None


def kl_pulls(arms: Mapping[str, Sequence[RunResult]], protocol: Protocol) -> list[KlPull]:
    terms = {arm: KlTerm.of(runs[0], protocol) for arm, runs in arms.items()}
    without_a_term = {_method(arms[arm][0]): arm for arm in reversed(terms) if terms[arm].placement == "none"}
    pulls = []
    for arm, runs in arms.items():
        against = None if terms[arm].placement == "none" else without_a_term.get(_method(runs[0]))
        own, free = _kl_by_seed(runs), _kl_by_seed(arms[against] if against else [])
        changes = [kl - free[seed] for seed, kl in own.items() if seed in free]
        pulls.append(
            KlPull(
                arm=arm,
                term=terms[arm],
                kl=fmean(own.values()) if own else None,
                against=against,
                seeds=len(changes),
                difference=fmean(changes) if changes else None,
                interval=mean_interval(changes, protocol.confidence),
            )
        )
    return pulls


def _method(run: RunResult) -> tuple[str, float]:
    recipe = run.manifest.config["recipe"]
    return recipe["algorithm"], recipe["actor"]["lr"]


def _kl_by_seed(runs: Sequence[RunResult]) -> dict[int, float]:
    return {run.manifest.seed: kl for run in runs if (kl := last_epoch_kl(run)) is not None}
