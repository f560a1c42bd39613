"""The templates in wording/, which hold a report's prose."""

from pathlib import Path
from typing import Any

from klrepro.util.wording import paragraph, wording_in

WORDING = wording_in(Path(__file__).parent / "wording")


def phrase(name: str, *arguments: Any) -> str:
    """One of those in phrases.j2."""
    return paragraph(getattr(WORDING.get_template("phrases.j2").module, name)(*arguments))
