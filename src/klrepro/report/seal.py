"""The summary's key `report`. With it, `verify` needs no wording: it recomputes the tables and checksums the prose."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from klrepro.analysis.summary import SUMMARY, Summary
from klrepro.report.pages import read_page
from klrepro.report.parts import Report
from klrepro.util.digests import digest_of_value

SEAL = "report"
PROSE_KEYS = ("reason", "observed", "caveats", "note")
"""Those of the summary."""


class Seal(BaseModel):
    tables: list[str]
    """Their names, in the report's order."""
    checksums: dict[str, str]
    """Of each file's text, by its name. The summary's is of its prose."""
    about_the_post: bool


def sealed(summary: Summary, report: Report, files: Mapping[str, str]) -> Summary:
    checksums = {name: read_page(name, text).checksum for name, text in files.items() if not name.endswith(".csv")}
    seal = Seal(
        tables=[table.name for table in report.tables],
        checksums=checksums | {SUMMARY: checksum_of_prose(summary)},
        about_the_post=report.about_the_post,
    )
    return summary | {SEAL: seal.model_dump()}


def checksum_of_prose(summary: Summary) -> str:
    items = [*summary["claims"], *summary["comparisons"]]
    return digest_of_value([[item.get(key) for key in PROSE_KEYS] for item in items])


def without_prose(summary: Summary) -> Summary:
    def bare(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [{key: value for key, value in item.items() if key not in PROSE_KEYS} for item in items]

    numbers = {key: value for key, value in summary.items() if key != SEAL}
    return numbers | {key: bare(summary[key]) for key in ("claims", "comparisons") if key in summary}
