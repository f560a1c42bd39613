"""Holds the stored summary, reports and tables against the records. No wording is read, so a release may reword."""

import csv
import html
import math
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, get_args

from klrepro.record.scores import SCORES
from klrepro.record.study_folder import SUMMARY
from klrepro.results.analysis.study import Study
from klrepro.results.analysis.summary import Summary
from klrepro.results.claims.tolerance import Verdict
from klrepro.results.report.browser import answer_rows, decompress, page_rows
from klrepro.results.report.escaping import one_line
from klrepro.results.report.exports import main_table_as_csv, main_table_as_latex
from klrepro.results.report.parts import Table
from klrepro.results.report.render import CSV, HTML, LATEX, MARKDOWN
from klrepro.results.report.results import Results
from klrepro.results.report.seal import SEAL, Page, Seal, StoredRow, checksum_of_prose, read_page, without_prose
from klrepro.results.report.tables import QUOTED, RECOMPUTED
from klrepro.results.verify.earlier import EARLIER_VERSIONS, earlier_tables, first_latex, summary_as_of, table_as_of
from klrepro.spec.load import validate
from klrepro.util.files import decode_text

_ABSENT = object()
_NAMING_KEYS = ("id", "arm", "seed", "a", "b", "score")
_NUMBER = r"[-+]?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?%?"
_STATES = ("complete", "stopped", "unfinished", "collapsed", "not started")
_BROWSER_CHUNK = re.compile(r'data-arm="([^"]*)" data-seed="(\d+)" data-epoch="(\d+)">([^<]*)<')
_VERDICT_IN_CAPITALS = re.compile(r"NOT TESTED|NOT REPRODUCED|REPRODUCED|INCONCLUSIVE")


def summary_faults(folder: Path, results: Results, stored: Summary) -> Iterator[str]:
    """Names each value of summary.json that the records do not give. `results` have the statistics of its version."""
    computed = summary_as_of(stored["report_version"], results.summary)
    for difference in _differences(without_prose(stored), without_prose(computed), place=""):
        yield f"{folder / SUMMARY}: {difference}"


def report_faults(folder: Path, results: Results, stored: Summary, *, has_html: bool) -> Iterator[str]:
    """Names each figure of the reports that the records do not give, and any prose that has changed."""
    version = stored["report_version"]
    seal = None
    if version not in EARLIER_VERSIONS:
        seal = validate(Seal, stored.get(SEAL, {}), f"{folder / SUMMARY}, {SEAL}")
        if seal.checksums.get(SUMMARY) != checksum_of_prose(stored):
            yield f"{folder / SUMMARY}: a reason or a note has changed since it was written."
    names = [MARKDOWN, CSV, LATEX]
    if has_html:
        names.append(HTML)
    for name in names:
        if (folder / name).exists():
            yield from _file_faults(folder, name, results, version, seal)
        else:
            yield f"{folder / name} is missing."


def _differences(stored: Any, computed: Any, place: str) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(computed, dict):
        for key in computed | stored:
            yield from _differences(stored.get(key, _ABSENT), computed.get(key, _ABSENT), f"{place}.{key}".lstrip("."))
    elif isinstance(stored, list) and isinstance(computed, list):
        stored_items = _by_name(stored)
        computed_items = _by_name(computed)
        for name in computed_items | stored_items:
            yield from _differences(stored_items.get(name), computed_items.get(name), f"{place}[{name}]")
    elif not _is_same(stored, computed):
        yield f"{place} is {_short(stored)}, and the records give {_short(computed)}."


def _by_name(items: Sequence[object]) -> dict[str, object]:
    """Names a list's items, so that a place reads runs[kl_ppo seed 2] and a missing item does not shift the others."""
    named: dict[str, object] = {}
    for index, item in enumerate(items):
        name = _name_of(item) or str(index)
        if name in named:
            name = f"{name}, again at {index}"
        named[name] = item
    return named


def _name_of(item: object) -> str:
    if not isinstance(item, dict):
        return ""
    keys = [key for key in _NAMING_KEYS if key in item]
    return " ".join(f"seed {item[key]}" if key == "seed" else str(item[key]) for key in keys)


def _is_same(stored: Any, computed: Any) -> bool:
    """Lets numbers differ in their last digits, as other versions of SciPy may."""
    if type(stored) in (int, float) and type(computed) in (int, float):
        return math.isclose(stored, computed, rel_tol=1e-7, abs_tol=1e-10)
    return type(stored) is type(computed) and bool(stored == computed)


def _short(value: object) -> str:
    text = "nothing" if value is _ABSENT else repr(value)
    return text if len(text) <= 120 else f"{text[:117]}..."


def _file_faults(folder: Path, name: str, results: Results, version: int, seal: Seal | None) -> Iterator[str]:
    path = folder / name
    text = decode_text(path.read_bytes(), path, errors="replace")
    page = read_page(name, text)
    if name == CSV:
        faults = list(_csv_faults(text, main_table_as_csv(results.study)))
    elif name == LATEX:
        computed = first_latex(results) if version == 1 else main_table_as_latex(results.study)
        faults = list(_latex_faults(text, computed))
    elif seal:
        faults = list(_sealed_page_faults(page, seal, results, version))
    else:
        faults = list(_earlier_page_faults(page, results))
    for fault in faults:
        yield f"{path}, {fault}"
    # The CSV file has no prose, and a wrong figure explains a wrong checksum already.
    if seal and name != CSV and not faults and seal.checksums.get(name) != page.checksum:
        yield f"{path}: its text has changed since it was written: it does not match its checksum in {SUMMARY}."
    if name == HTML:
        yield from _browser_faults(path, text, results.study, version)


def _sealed_page_faults(page: Page, seal: Seal, results: Results, version: int) -> Iterator[str]:
    """Checks a report whose summary lists its tables by name."""
    if len(page.tables) != len(seal.tables):
        yield f"line 1: it has {len(page.tables)} tables, and {SUMMARY} lists {len(seal.tables)}."
        return
    facts = _facts_pattern(results)
    for name, table in zip(seal.tables, page.tables, strict=True):
        if name in RECOMPUTED:
            yield from _table_faults(table, table_as_of(version, name, results), facts)
        elif name not in QUOTED:
            yield f"line {table[0].line}: {SUMMARY} calls this table {name!r}, which this klrepro does not have."


def _earlier_page_faults(page: Page, results: Results) -> Iterator[str]:
    """Checks a report of one of EARLIER_VERSIONS, whose tables are known only by their headers."""
    facts = _facts_pattern(results)
    seen = Counter[tuple[str, ...]]()
    for table in page.tables:
        header = tuple(" ".join(cell.split()) for cell in table[0].cells)
        computed = earlier_tables(header, results)
        if computed is None:
            continue
        place = seen[header]  # tables with one header come in a fixed order
        seen[header] += 1
        if place < len(computed):
            yield from _table_faults(table, computed[place], facts)
        else:
            yield f"line {table[0].line}: no release wrote this table."
    yield from _opening_faults(page, results)


def _opening_faults(page: Page, results: Results) -> Iterator[str]:
    stated = _VERDICT_IN_CAPITALS.findall(" ".join(page.words))
    claims = [claim for claim in results.summary.claims if claim.id == "accuracy" or claim.verdict != "not tested"]
    verdicts = [claim.verdict.upper() for claim in claims]
    if sorted(stated) != sorted(verdicts):
        yield f"line 3: it says {', '.join(stated) or 'no verdict'} where the records give {', '.join(verdicts)}."


def _facts_pattern(results: Results) -> re.Pattern[str]:
    """Makes a pattern for what a cell states apart from its wording: numbers, names, verdicts and states."""
    summary = results.summary
    arms = [*(run.counted_as for run in summary.runs), *(arm for arm, _ in summary.not_started)]
    names = {*arms, one_line(summary.model), summary.dataset, *get_args(Verdict), *_STATES, *SCORES}
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.compile(rf"(?<!\w)(?:{longest_first})(?!\w)|{_NUMBER}")


def _table_faults(stored: Sequence[StoredRow], computed: Table, facts: re.Pattern[str]) -> Iterator[str]:
    header, *rows = stored
    if len(rows) != len(computed.rows):
        yield f"line {header.line}: the table has {len(rows)} rows, and the records give {len(computed.rows)}."
        return
    for row, cells in zip(rows, computed.rows, strict=True):
        if len(row.cells) != len(cells):
            yield f"line {row.line}: the row has {len(row.cells)} cells, and the records give {len(cells)}."
            continue
        for column, cell in enumerate(cells):
            shown = one_line(row.cells[column])
            expected = one_line(cell)
            if column not in computed.prose_columns and facts.findall(shown) != facts.findall(expected):
                yield f"line {row.line}: it has {shown[:80]!r} where the records give {expected[:80]!r}."


def _csv_faults(stored: str, computed: str) -> Iterator[str]:
    for line, (stored_row, computed_row) in enumerate(zip_longest(_csv_rows(stored), _csv_rows(computed)), 1):
        for shown, expected in zip_longest(stored_row or [], computed_row or []):
            if shown != expected:
                yield f"line {line}: it has {shown!r} where the records give {expected!r}."
                break


def _csv_rows(text: str) -> list[list[str]]:
    return [row for row in csv.reader(text.splitlines()) if row]


def _latex_faults(stored: str, computed: str) -> Iterator[str]:
    no_row: tuple[int, list[str]] = (1, [])
    rows = zip_longest(_latex_figures(stored), _latex_figures(computed), fillvalue=no_row)
    for (line, shown), (_, expected) in rows:
        if shown != expected:
            yield f"line {line}: it has {' '.join(shown)!r} where the records give {' '.join(expected)!r}."


def _latex_figures(text: str) -> list[tuple[int, list[str]]]:
    """Gives the numbers of each row that has any, with its line. Of a row's label, only a count of seeds is taken."""
    figures = []
    for line, row in enumerate(text.replace("$-$", "-").splitlines(), 1):
        label, _, cells = row.partition(" & ")
        numbers = re.findall(r"^\d+$|\d+(?= seeds?\))", label) + re.findall(_NUMBER, cells)
        if numbers and not row.startswith("%"):
            figures.append((line, numbers))
    return figures


def _browser_faults(path: Path, page: str, study: Study, version: int) -> Iterator[str]:
    """Checks the answers that report.html carries for its answer browser."""
    rows_of = answer_rows if version in EARLIER_VERSIONS else page_rows
    runs = {(run.arm, run.manifest.seed): run for run in study.runs}
    for arm, seed, epoch, compressed in _BROWSER_CHUNK.findall(page):
        place = f"{path}, answers of {arm}, seed {seed}, epoch {epoch}"
        run = runs.get((html.unescape(arm), int(seed)))
        if run is None or int(epoch) >= len(run.test):
            yield f"{place}: the records have no such evaluation."
            continue
        try:
            shown = list(decompress(compressed))
        except (OSError, EOFError, ValueError, TypeError, zlib.error):
            shown = []
        expected = rows_of(run, int(epoch))
        if shown != expected:
            ids = [row[0] for row, shown_row in zip(expected, shown, strict=False) if row != shown_row]
            yield f"{place}: they differ from the records, first in {ids[0] if ids else 'their number'}."
