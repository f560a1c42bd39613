"""`klrepro pack`: turns a study into an archive for publishing, and an archive back into a study's folder."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from klrepro.record.archive import ARCHIVE, ARCHIVE_NOTE, ArchiveNote, is_packed, opened, write_archive
from klrepro.record.documents import read_document
from klrepro.record.evaluations import find_evaluations
from klrepro.record.store import MANIFEST, METRICS, RunRecord
from klrepro.record.study_folder import FINDING, STUDY_FILE, SUMMARY, find_records
from klrepro.results.analysis.study import Study, analyse
from klrepro.results.report.content import report_on
from klrepro.results.report.drawing import render_chart
from klrepro.results.report.render import MARKDOWN, text_files, write_sealed
from klrepro.results.report.results import Results
from klrepro.results.report.seal import keep_edited, note_written
from klrepro.results.verify.records import record_faults
from klrepro.spec.load import flatten
from klrepro.spec.secrets import is_secret
from klrepro.util.errors import InputError, KlreproError
from klrepro.util.files import digest_of_file, read_text, write_atomically, written_aside

_ADVICE = "Move it away, or name another folder."


def pack_study(source: Path, out: Path, url: str | None = None) -> None:
    """Writes the archive into `out`, and beside it what a reader sees first. No report there holds a question."""
    if not _may_be_replaced(out):
        raise InputError(f"{out} holds something other than a packed study. Name a new folder with --out.")
    with _opened_with_its_finding(source) as folder, TemporaryDirectory() as temporary, written_aside(out) as beside:
        results = Results.of(analyse(folder))
        if fault := next(record_faults(folder, results.summary.as_object()), None):
            raise KlreproError(f"Only a whole study can be packed. {fault}")
        _refuse_secrets(results.study)

        inside = Path(temporary)
        for path in _record_files(folder):
            write_atomically(inside / path.relative_to(folder), path.read_bytes())
        report = report_on(results)
        write_sealed(inside, results, report, text_files(results.study, report, has_html=False))
        if url is None and (out / ARCHIVE_NOTE).exists():
            url = read_document(out / ARCHIVE_NOTE, ArchiveNote).url
        write_archive(inside, [path for path in inside.rglob("*") if path.is_file()], beside, url)
        _refuse_to_lose_records(folder, beside / ARCHIVE, out)
        _refuse_to_lose_a_finding(folder, out)

        for path in (inside / SUMMARY, inside / MARKDOWN, *inside.glob(FINDING)):
            shutil.copy(path, beside)
        for chart in report.charts:
            write_atomically(beside / "figures" / f"{chart.name}.png", render_chart(chart, ["png"])["png"])
        keep_edited(out)
    note_written(out)


def unpack_study(source: Path, out: Path) -> None:
    if out.exists():
        raise InputError(f"{out} exists already. Run klrepro report on it, or name a new folder with --out.")
    with _opened_with_its_finding(source) as folder, written_aside(out) as partial:
        shutil.copytree(folder, partial, dirs_exist_ok=True)
        partial.chmod(partial.parent.stat().st_mode)  # copytree gave it that of a private temporary folder
        note_written(partial)  # the archive keeps these files, so a new report need not


@contextmanager
def _opened_with_its_finding(source: Path) -> Iterator[Path]:
    """Opens a study. A finding beside an archive takes the place of the one in it, since that is where people edit."""
    with opened(source) as folder:
        if folder != source and (source / FINDING).is_file():
            shutil.copy(source / FINDING, folder)
        yield folder


def _refuse_to_lose_a_finding(folder: Path, out: Path) -> None:
    """Refuses to replace a finding that was written in `out`, and that its archive does not hold."""
    if not (out / FINDING).exists() or _finding_in(out) == _finding_in(folder):
        return
    if (out / ARCHIVE).exists():
        with opened(out) as replaced:
            if _finding_in(out) == _finding_in(replaced):
                return
    raise InputError(f"{out / FINDING} has been edited, and would be lost. Put it into the study that you pack.")


def _finding_in(folder: Path) -> list[str]:
    return read_text(folder / FINDING).split() if (folder / FINDING).exists() else []


def _may_be_replaced(out: Path) -> bool:
    if not out.exists():
        return True
    return out.is_dir() and (is_packed(out) or not any(out.iterdir()))


def _refuse_secrets(study: Study) -> None:
    """Refuses a study with a secret among verl's settings, as some stored runs have."""
    for run in study.runs:
        if keys := [key for key, value in flatten(run.manifest.config.verl) if is_secret(key, value)]:
            raise InputError(
                f"{run.record.folder / MANIFEST} seems to hold a secret, in verl.{keys[0]}, and an archive would pass "
                "it on. Run the study again with that setting from the environment, or share only its report."
            )


def _record_files(folder: Path) -> list[Path]:
    """The files that go into an archive. Logs, locks and whatever else lies in the folder stay behind."""
    files = [folder / STUDY_FILE, *folder.glob(FINDING)]
    for record in find_records(folder):
        files += [record.folder / name for name in (MANIFEST, *record.checksums())]
    for evaluation in find_evaluations(folder):
        files += [evaluation.note_file, evaluation.answers_file]
    return files


def _refuse_to_lose_records(folder: Path, archive: Path, out: Path) -> None:
    """Refuses to replace `out` with `archive`, which was made from `folder`, if `out` holds anything more."""
    if not (out / ARCHIVE_NOTE).exists():
        return
    if not (out / ARCHIVE).exists():
        if read_document(out / ARCHIVE_NOTE, ArchiveNote).sha256 != digest_of_file(archive):
            raise InputError(f"{out} stands for another archive, which is not here to compare with. {_ADVICE}")
        return
    with opened(out) as replaced:
        records = {record.read_manifest().run_id: record for record in find_records(folder)}
        for old in find_records(replaced):
            new = records.get(old.read_manifest().run_id)
            if new is None:
                raise InputError(f"{out} holds other runs, which would be lost. {_ADVICE}")
            if _is_ahead(old, new):
                raise InputError(f"{out} holds more of {old.folder.relative_to(replaced)} than this copy. {_ADVICE}")
        for path in _record_files(replaced):
            name = path.relative_to(replaced)
            if not (folder / name).exists():
                raise InputError(f"{out} holds {name}, which this copy lacks, and which would be lost. {_ADVICE}")


def _is_ahead(record: RunRecord, other: RunRecord) -> bool:
    has_more_steps = len(record.read_lines(METRICS)) > len(other.read_lines(METRICS))
    return has_more_steps or (record.is_finished() and not other.is_finished())
