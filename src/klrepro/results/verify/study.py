"""Verifies a study's folder or archive, or every study below a folder."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from klrepro.record.archive import (
    ARCHIVE,
    ArchiveElsewhereError,
    NoStudyInArchiveError,
    is_packed,
    loose_archives,
    opened,
)
from klrepro.record.store import MANIFEST
from klrepro.record.study_folder import FINDING, SUMMARY, find_studies
from klrepro.results.analysis.runs import MALFORMED
from klrepro.results.analysis.study import Study, analyse
from klrepro.results.analysis.summary import REPORT_VERSION, Summary
from klrepro.results.claims.protocol import find_protocol
from klrepro.results.report.render import HTML, IN_THE_ARCHIVE, MARKDOWN
from klrepro.results.verify.earlier import EARLIER_VERSIONS, results_as_of
from klrepro.results.verify.records import check_grades, record_faults
from klrepro.results.verify.reports import report_faults, summary_faults
from klrepro.tasks import SCORER_VERSION
from klrepro.tasks.graders import find_grader
from klrepro.util.errors import InputError, KlreproError, brief
from klrepro.util.files import read_json

LIMITS = (
    "This shows that the results follow from the stored answers. It cannot show that the named model gave those "
    "answers, that no run was discarded unseen, or that a record was not rewritten together with its checksums. "
    "Of the reports, the tables are recomputed and the prose is held to a checksum. Pictures, styles and scripts are "
    "not checked, and neither is the truth of an author's finding."
)
FAILURE = "The check failed: do not rely on results that are NOT VERIFIED."
_MAX_SHOWN = 40


@dataclass
class Verification:
    folder: str
    runs: int = 0
    answers: int = 0
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    checked: bool = True
    """False for a study whose archive has not been downloaded, and for a zip file that holds no study."""
    graded_again: bool = True
    """False if the stored grades were taken as they are."""

    def __str__(self) -> str:
        lines = [f"FAULT {fault}" for fault in self.faults[:_MAX_SHOWN]]
        if len(self.faults) > _MAX_SHOWN:
            lines.append(f"... and {len(self.faults) - _MAX_SHOWN:,} more; --json lists all.")
        lines += [f"note  {note}" for note in self.notes[:_MAX_SHOWN]]
        lines.append(f"{self.folder}: {self._outcome()}")
        return "\n".join(lines)

    def _outcome(self) -> str:
        if self.faults:
            return "NOT VERIFIED."
        if not self.checked:
            return "NOT CHECKED."
        how = "scored again" if self.graded_again else "counted by their stored grades"
        return f"verified. {self.answers:,} answers of {self.runs} runs were {how}."


def describe_verifications(studies: Sequence[Verification]) -> str:
    has_passed = not any(study.faults for study in studies)
    return "\n".join([*map(str, studies), LIMITS if has_passed else FAILURE])


def verify_all(folder: Path, grader: str | None = None) -> list[Verification]:
    """Verifies a study or an archive, or all in a folder. `grader` is one that runs code, and may be run."""
    if grader:
        find_grader(grader).check_ready()
    if folder.is_file():
        return [verify_study(folder, grader)]
    archives = loose_archives(folder)
    studies = [verify_study(study, grader) for study in find_studies(folder, required=not archives)]
    studies += [_verify_loose_archive(archive, grader) for archive in archives]
    if not any(study.checked for study in studies):
        raise InputError(studies[0].notes[0])
    return studies


def verify_study(folder: Path, grader: str | None = None) -> Verification:
    if is_packed(folder):
        return _verify_archived(folder, grader)
    return _verify_folder(folder, grader, has_html=not _was_unzipped(folder))


def _verify_loose_archive(archive: Path, grader: str | None) -> Verification:
    """Verifies a zip file that the user did not name, and that therefore may be no study at all."""
    try:
        return _verify_archived(archive, grader)
    except NoStudyInArchiveError as error:
        return Verification(str(archive), notes=[str(error)], checked=False)
    except KlreproError as error:
        return Verification(str(archive), faults=[str(error)])


def _verify_archived(path: Path, grader: str | None) -> Verification:
    """Verifies an archive, or the folder that `klrepro pack` wrote around one."""
    archive = path if path.is_file() else path / ARCHIVE
    try:
        with opened(path) as contents:
            verification = _verify_folder(contents, grader, has_html=(contents / HTML).exists())
            faults = [fault.replace(str(contents), str(archive)) for fault in verification.faults]
            if path.is_dir():
                faults += _faults_beside_the_archive(path, contents)
    except ArchiveElsewhereError as error:
        return Verification(str(path), notes=[str(error)], checked=False)
    except KlreproError as error:
        if path.is_file():
            raise
        return Verification(str(path), faults=[str(error)])
    return replace(verification, folder=str(path), faults=faults)


def _faults_beside_the_archive(folder: Path, contents: Path) -> Iterator[str]:
    for name in (SUMMARY, MARKDOWN, FINDING):
        if _lines(folder / name) != _lines(contents / name):
            yield f"{folder / name} is not the one in {folder / ARCHIVE}."


def _was_unzipped(folder: Path) -> bool:
    """Says whether a person or a browser unzipped an archive here. The folder then lacks report.html, as that does."""
    says_so = any(line.startswith(IN_THE_ARCHIVE.encode()) for line in _lines(folder / MARKDOWN))
    return says_so and not (folder / HTML).exists()


def _lines(path: Path) -> list[bytes]:
    """Reads a file without its line ends, which git may have changed. A missing one is empty."""
    return path.read_bytes().splitlines() if path.exists() else []


def _verify_folder(folder: Path, grader: str | None, *, has_html: bool) -> Verification:
    verification = Verification(str(folder))
    stored: Summary = {}
    try:
        stored = _read_summary(folder)
    except KlreproError as error:
        verification.faults.append(str(error))
    verification.faults += record_faults(folder, stored)
    if verification.faults:
        verification.notes.append("The summary and the reports were not recomputed, because of the faults above.")
        return verification
    try:
        _check_grades(verification, folder, grader)
        study = analyse(folder)
        _check_runs(verification, study)
        _check_results(verification, folder, study, stored, has_html=has_html)
    except KlreproError as error:
        verification.faults.append(str(error))
    except MALFORMED as error:
        verification.faults.append(f"{folder} holds a value of the wrong kind ({brief(error)}).")
    return verification


def _read_summary(folder: Path) -> Summary:
    path = folder / SUMMARY
    if not path.exists():
        raise KlreproError(f"{path} is missing. `klrepro report` writes it, also for an unfinished study.")
    return read_json(path)


def _check_grades(verification: Verification, folder: Path, grader: str | None) -> None:
    grades = check_grades(folder, grader)
    verification.faults += grades.faults
    verification.notes += grades.notes
    verification.graded_again = not grades.skipped_graders


def _check_runs(verification: Verification, study: Study) -> None:
    """Counts the runs and their answers, and names those that cannot be judged or have not ended."""
    verification.runs = len(study.runs)
    for run in study.runs:
        verification.answers += sum(len(scored.strict) for scored in run.all_scored)
        if find_protocol(run.manifest.protocol_hash) is None:
            verification.faults.append(
                f"{run.record.folder / MANIFEST}: the protocol has changed since this run, and this klrepro does not "
                f"have its own, which is that of commit {run.manifest.commit or 'unknown'}."
            )
    unfinished = sum(not run.has_ended for run in study.runs)
    if unfinished:
        verification.notes.append(f"Unfinished runs, whose files have no checksums yet: {unfinished}.")
    if study.not_started:
        verification.notes.append(f"Planned runs that have not started: {len(study.not_started)}.")


def _check_results(verification: Verification, folder: Path, study: Study, stored: Summary, *, has_html: bool) -> None:
    """Computes the summary and the reports as the stored summary's version did, and compares them."""
    reference = stored.get("reference")
    if reference:
        verification.notes.append("The reference result that is shown beside this study is taken as stored.")
    unknown_versions = list(_version_faults(folder, stored))
    if unknown_versions:
        verification.faults += unknown_versions
        return
    version = stored["report_version"]
    if version in EARLIER_VERSIONS:
        verification.notes.append(
            f"The results were made with report version {version}. Their numbers, tables and verdicts were recomputed "
            "as that version did. Their prose is unchecked, and so are the tables that quote the post or other people. "
            "`klrepro report` writes them again."
        )
    results = results_as_of(version, study, reference)
    verification.faults += summary_faults(folder, results, stored)
    verification.faults += report_faults(folder, results, stored, has_html=has_html)


def _version_faults(folder: Path, stored: Summary) -> Iterator[str]:
    for key, newest in (("scorer_version", SCORER_VERSION), ("report_version", REPORT_VERSION)):
        version = stored.get(key)
        if type(version) is not int or not 1 <= version <= newest:
            yield (
                f"{folder / SUMMARY}: {key} is {version!r}, which no klrepro up to this one has had. "
                "If a later one wrote it, upgrade."
            )
