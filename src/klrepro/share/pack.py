"""Packs a study for publishing, and unpacks one for reading."""

import shutil
import tempfile
from pathlib import Path

from klrepro.analysis.study import analyse
from klrepro.analysis.summary import SUMMARY, summarise
from klrepro.record.archive import ARCHIVE, is_packed, opened, write_archive
from klrepro.record.evaluations import find_evaluations
from klrepro.record.planned_runs import STUDY_FILE
from klrepro.record.store import MANIFEST, find_records
from klrepro.report.content import build_report
from klrepro.report.drawing import render_chart
from klrepro.report.render import MARKDOWN, text_files
from klrepro.util.errors import InputError, KlreproError
from klrepro.util.files import write_atomically, write_json
from klrepro.verify.records import record_faults


def pack_study(source: Path, out: Path, url: str | None = None) -> None:
    """`out` gets the archive, and beside it what a reader sees first. No report in it holds a question."""
    if out.exists() and not (out.is_dir() and (is_packed(out) or not any(out.iterdir()))):
        raise InputError(f"{out} holds something other than a packed study. Name a new folder with --out.")
    with opened(source) as folder, tempfile.TemporaryDirectory() as temporary:
        inside, beside = Path(temporary, "inside"), Path(temporary, "beside")
        study = analyse(folder)
        summary = summarise(study, None)
        for fault in record_faults(folder, summary):
            raise KlreproError(f"Only a whole study can be packed. {fault}")
        for path in _record_files(folder):
            write_atomically(inside / path.relative_to(folder), path.read_bytes())
        report = build_report(study, None)
        for name, text in text_files(study, report, has_html=False).items():
            write_atomically(inside / name, text)
        write_json(inside / SUMMARY, summary)
        write_archive(inside, [path for path in inside.rglob("*") if path.is_file()], beside, url)
        for name in (SUMMARY, MARKDOWN):
            shutil.copy(inside / name, beside)
        for chart in report.charts:
            write_atomically(beside / "figures" / f"{chart.name}.png", render_chart(chart, ["png"])["png"])
        _refuse_to_replace_other_records(folder, out)
        shutil.copytree(beside, out, dirs_exist_ok=True)


def unpack_study(source: Path, out: Path) -> None:
    if out.exists():
        raise InputError(f"{out} exists already. Run klrepro report on it, or name a new folder with --out.")
    with opened(source) as folder:
        shutil.copytree(folder, out)


def _record_files(folder: Path) -> list[Path]:
    """Logs, locks and whatever else lies in the folder stay behind."""
    runs = [record.folder / name for record in find_records(folder) for name in (MANIFEST, *record.checksums())]
    evaluations = [path for each in find_evaluations(folder) for path in (each.note_file, each.answers_file)]
    return [folder / STUDY_FILE, *runs, *evaluations]


def _refuse_to_replace_other_records(folder: Path, out: Path) -> None:
    if not (out / ARCHIVE).exists():
        return
    with opened(out) as earlier:
        if not _run_ids(earlier) <= _run_ids(folder):
            raise InputError(f"{out} holds other runs, which would be lost. Move it away, or name another folder.")


def _run_ids(folder: Path) -> set[str]:
    return {record.read_manifest().run_id for record in find_records(folder)}
