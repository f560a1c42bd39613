"""The post's three KL phases. verl has none: it keeps one controller for a whole run."""

from typing import Literal

from klrepro.recipe.schema import Kl

Phase = Literal["fixed", "warmup", "stable", "acceleration"]


def phase_at(step: int, total_steps: int, kl: Kl) -> Phase:
    """Steps count from 1."""
    if kl.schedule == "fixed":
        return "fixed"
    if step <= round(kl.warmup_share * total_steps):
        return "warmup"
    return "acceleration" if step > total_steps - round(kl.acceleration_share * total_steps) else "stable"
