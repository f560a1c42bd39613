"""The stored reports and tables against the records. No wording is read, so a later release may reword them."""

import csv
import html
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from klrepro.analysis.study import Study
from klrepro.analysis.summary import SUMMARY, Summary
from klrepro.recipe.load import validate
from klrepro.report.browser import answer_rows, page_rows, unpack
from klrepro.report.exports import main_table_as_csv, main_table_as_latex
from klrepro.report.pages import Page, read_page
from klrepro.report.render import CSV, HTML, LATEX, MARKDOWN
from klrepro.report.results import Results
from klrepro.report.seal import SEAL, Seal, checksum_of_prose
from klrepro.report.tables import QUOTED, RECOMPUTED
from klrepro.util.text import decode_text
from klrepro.verify.earlier import EARLIER_VERSIONS, earlier_tables, first_latex
from klrepro.verify.tables import facts_pattern, latex_figures, table_faults

_CHUNK = re.compile(r'data-arm="([^"]*)" data-seed="(\d+)" data-epoch="(\d+)">([^<]*)<')
_VERDICT_IN_CAPITALS = re.compile(r"NOT TESTED|NOT REPRODUCED|REPRODUCED|INCONCLUSIVE")
_EDITED = f"its text has changed since it was written: it does not match its checksum in {SUMMARY}."


def stored_report_faults(folder: Path, results: Results, stored: Summary, has_html: bool) -> Iterator[str]:
    """`results` have the statistics of the stored summary's version."""
    version = stored["report_version"]
    seal = None if version in EARLIER_VERSIONS else validate(Seal, stored.get(SEAL, {}), f"{folder / SUMMARY}, {SEAL}")
    if seal and seal.checksums.get(SUMMARY) != checksum_of_prose(stored):
        yield f"{folder / SUMMARY}: a reason or a note has changed since it was written."
    for name in (MARKDOWN, CSV, LATEX, HTML) if has_html else (MARKDOWN, CSV, LATEX):
        path = folder / name
        if not path.exists():
            yield f"{path} is missing."
            continue
        text = decode_text(path.read_bytes(), path, errors="replace")
        page = read_page(name, text)
        if name == CSV:
            faults = list(_csv_faults(text, main_table_as_csv(results.study)))
        elif name == LATEX:
            computed = first_latex(results) if version == 1 else main_table_as_latex(results.study)
            faults = list(_latex_faults(text, computed))
        else:
            faults = list(_named_table_faults(page, seal, results) if seal else _earlier_page_faults(page, results))
        yield from (f"{path}, {fault}" for fault in faults)
        if seal and name != CSV and not faults and seal.checksums.get(name) != page.checksum:
            yield f"{path}: {_EDITED}"
        if name == HTML:
            yield from _browser_faults(path, text, results.study, version)


def _named_table_faults(page: Page, seal: Seal, results: Results) -> Iterator[str]:
    if len(page.tables) != len(seal.tables):
        yield f"line 1: it has {len(page.tables)} tables, and {SUMMARY} lists {len(seal.tables)}."
        return
    facts = facts_pattern(results)
    for name, table in zip(seal.tables, page.tables, strict=True):
        if name in RECOMPUTED:
            yield from table_faults(table, RECOMPUTED[name](results), facts)
        elif name not in QUOTED:
            yield f"line {table[0].line}: {SUMMARY} calls this table {name!r}, which this klrepro does not have."


def _earlier_page_faults(page: Page, results: Results) -> Iterator[str]:
    facts, seen = facts_pattern(results), Counter[str]()
    for table in page.tables:
        header = [" ".join(cell.split()) for cell in table[0].cells]
        if (computed := earlier_tables(header, results)) is None:
            continue
        place = seen[str(header)]  # tables with one header come in a fixed order
        seen[str(header)] += 1
        if place < len(computed):
            yield from table_faults(table, computed[place], facts)
        else:
            yield f"line {table[0].line}: no release wrote this table."
    opening = _VERDICT_IN_CAPITALS.findall(" ".join(page.words))
    claims = [claim for claim in results.summary.claims if claim.id == "accuracy" or claim.verdict != "not tested"]
    if sorted(opening) != sorted(verdicts := [claim.verdict.upper() for claim in claims]):
        yield f"line 3: it says {', '.join(opening) or 'no verdict'} where the records give {', '.join(verdicts)}."


def _csv_faults(stored: str, computed: str) -> Iterator[str]:
    has, should = ([row for row in csv.reader(text.splitlines()) if row] for text in (stored, computed))
    for line, (old, new) in enumerate(zip_longest(has, should), 1):
        if old != new:
            first = next(pair for pair in zip_longest(old or [], new or []) if pair[0] != pair[1])
            yield f"line {line}: it has {first[0]!r} where the records give {first[1]!r}."


def _latex_faults(stored: str, computed: str) -> Iterator[str]:
    for (line, has), (_, should) in zip_longest(latex_figures(stored), latex_figures(computed), fillvalue=(1, [])):
        if has != should:
            yield f"line {line}: it has {' '.join(has)!r} where the records give {' '.join(should)!r}."


def _browser_faults(path: Path, page: str, study: Study, version: int) -> Iterator[str]:
    rows_of = answer_rows if version in EARLIER_VERSIONS else page_rows
    runs = {(run.arm, run.manifest.seed): run for run in study.runs}
    for arm, seed, epoch, packed in _CHUNK.findall(page):
        place, run = f"{path}, answers of {arm}, seed {seed}, epoch {epoch}", runs.get((html.unescape(arm), int(seed)))
        if run is None or int(epoch) >= len(run.test):
            yield f"{place}: the records have no such evaluation."
            continue
        try:
            shown = list(unpack(packed))
        except (OSError, EOFError, ValueError, TypeError, zlib.error):
            shown = []
        if shown != (rows := rows_of(run, int(epoch))):
            first = next((row[0] for row, other in zip(rows, shown, strict=False) if row != other), "their number")
            yield f"{place}: they differ from the records, first in {first}."
