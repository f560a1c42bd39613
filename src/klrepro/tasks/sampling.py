"""What several sampled answers to each problem show: whether any is right, and whether most are."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean

Vote = tuple[Hashable | None, bool]
"""What a sample answered, or None if it gave no answer, and whether that is right."""


def pass_at(groups: Sequence[Sequence[bool]]) -> dict[str, float]:
    """The unbiased estimate of Chen et al. (2021), for every k up to the fewest samples of a problem."""
    kinds = Counter((len(group), sum(group)) for group in groups)
    misses = [0.0] * min(map(len, groups))
    for (n, right), count in kinds.items():
        chance = 1.0  # that k samples are all wrong
        for k in range(len(misses)):
            chance *= max(0, n - right - k) / (n - k)
            misses[k] += count * chance
    return {str(k): 1 - missed / len(groups) for k, missed in enumerate(misses, 1)}


def shown_passes(passes: Mapping[str, float]) -> dict[str, float]:
    """The powers of two, and the last."""
    return {k: share for k, share in passes.items() if int(k).bit_count() == 1 or int(k) == len(passes)}


def majority_vote(groups: Sequence[Sequence[Vote]]) -> float:
    """A tie earns the share of the tied answers that are right, so the order of samples plays no part."""
    return fmean(map(_vote, groups))


def _vote(samples: Sequence[Vote]) -> float:
    votes = Counter(sample for sample in samples if sample[0] is not None)
    most = max(votes.values(), default=0)
    return fmean(is_right for (_, is_right), count in votes.items() if count == most) if votes else 0.0
