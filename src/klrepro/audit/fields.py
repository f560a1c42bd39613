"""The `name:value - name:value` part of a step's line on the console."""

import re

VALUE = r"(?:(?:np|numpy)\.\w+\(|tensor\()?([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf))"

_FIELD = re.compile(rf"(.{{1,300}}?): ?{VALUE}")
_STUMP = re.compile(r"[^:]*(: ?([-+]|n|np|np\.\w*|tensor|[\w.]+\([^)]*|[-+\d.]+(\.|e[-+]?))?)?|.* -")


class ConsoleSteps:
    """Remembers the whole lines, since only they show that a file's last one stops too early."""

    def __init__(self) -> None:
        self._last_names: set[str] = set()
        self._fewest_digits: dict[str, int] = {}

    def read(self, text: str, is_ended: bool) -> dict[str, float] | None:
        """None for a line that is cut short."""
        pieces = text.rstrip().split(" - ")
        if _STUMP.fullmatch(pieces[-1]):
            return None
        fields = {field[1]: field[2] for field in map(_FIELD.match, pieces) if field}
        if fields and not is_ended and self._stops_early(*fields.copy().popitem()):
            return None
        self._last_names.update(list(fields)[-1:])
        for name, value in fields.items():
            self._fewest_digits[name] = min(_decimals(value), self._fewest_digits.get(name, _decimals(value)))
        return {name: float(value) for name, value in fields.items()}

    def _stops_early(self, name: str, value: str) -> bool:
        if name not in self._fewest_digits:
            return False
        return name not in self._last_names or _decimals(value) < self._fewest_digits[name]


def _decimals(value: str) -> int:
    return len(value.partition(".")[2])
