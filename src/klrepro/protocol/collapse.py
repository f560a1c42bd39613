"""The protocol's rule for a collapse, on one curve of scores."""

from collections.abc import Sequence

import numpy as np

from klrepro.protocol.rules import CollapseRule


def has_fallen(scores: Sequence[float], rule: CollapseRule) -> bool:
    curve = np.array(scores)
    best = np.maximum.accumulate(curve)
    return bool(np.any((curve < rule.share_of_best * best) & (best - curve >= rule.min_drop - 1e-12)))
