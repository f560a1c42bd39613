"""Numbers as the terminal and the reports show them."""

from collections.abc import Sequence


def number(value: float | None, style: str = ".3g") -> str:
    return "-" if value is None else format(value, style)


def percent(value: float, interval: Sequence[float] | None = None) -> str:
    return f"{value:.1%}" + (f" ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})" if interval else "")


def points(value: float, interval: Sequence[float] | None = None) -> str:
    """A difference of two scores, in percentage points."""
    ends = f" ({100 * interval[0]:+z.1f} to {100 * interval[1]:+z.1f})" if interval else ""
    return f"{100 * value:+z.1f}{ends}"
