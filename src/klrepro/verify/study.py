"""Verifies a study's folder, or every study below a folder."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from klrepro.analysis.study import Study, analyse
from klrepro.analysis.summary import REPORT_VERSION, SUMMARY, Summary, summarise
from klrepro.protocol.rules import find_protocol
from klrepro.record.planned_runs import find_studies
from klrepro.record.store import MANIFEST
from klrepro.tasks import SCORER_VERSION
from klrepro.util.errors import KlreproError, brief
from klrepro.util.files import read_json
from klrepro.verify.records import MALFORMED, record_faults
from klrepro.verify.reports import report_faults
from klrepro.verify.summary import differences
from klrepro.verify.versions import EARLIER_REPORTS

LIMITS = (
    "This shows that the results follow from the stored answers. It cannot show that the named model gave those "
    "answers, that no run was discarded unseen, or that a record was not rewritten together with its checksums. "
    "Of the reports, the text is compared, and not the pictures, styles or scripts."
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

    def __str__(self) -> str:
        lines = [f"FAULT {fault}" for fault in self.faults[:_MAX_SHOWN]]
        lines += [f"... and {len(self.faults) - _MAX_SHOWN:,} more; --json lists all."] * (
            len(self.faults) > _MAX_SHOWN
        )
        lines += [f"note  {note}" for note in self.notes[:_MAX_SHOWN]]
        passed = f"verified. {self.answers:,} answers of {self.runs} runs were scored again."
        return "\n".join([*lines, f"{self.folder}: {'NOT VERIFIED.' if self.faults else passed}"])


def describe_verifications(studies: Sequence[Verification]) -> str:
    has_passed = not any(study.faults for study in studies)
    return "\n".join([*map(str, studies), LIMITS if has_passed else FAILURE])


def verify_all(folder: Path) -> list[Verification]:
    return [verify_study(study) for study in find_studies(folder)]


def verify_study(folder: Path) -> Verification:
    found, stored = Verification(str(folder)), {}
    try:
        stored = read_json(folder / SUMMARY)
    except FileNotFoundError:
        found.faults.append(f"{folder / SUMMARY} is missing. `klrepro report` writes it, also for an unfinished study.")
    except KlreproError as error:
        found.faults.append(str(error))
    found.faults += record_faults(folder, stored)
    if found.faults:
        found.notes.append("The summary and the reports were not recomputed, because of the faults above.")
        return found
    try:
        _compare_results(folder, analyse(folder), stored, found)
    except KlreproError as error:
        found.faults.append(str(error))
    except MALFORMED as error:
        found.faults.append(f"{folder} holds a value of the wrong kind ({brief(error)}).")
    return found


def _compare_results(folder: Path, study: Study, stored: Summary, found: Verification) -> None:
    found.runs = len(study.runs)
    found.answers = sum(len(scored.strict) for run in study.runs for scored in run.test + run.dev)
    found.faults += [
        f"{run.record.folder / MANIFEST}: the protocol has changed since this run, and this klrepro does not have "
        f"its own, which is that of commit {run.manifest.commit or 'unknown'}."
        for run in study.runs
        if find_protocol(run.manifest.protocol_hash) is None
    ]
    if waiting := len(study.not_started) + sum(not run.has_ended for run in study.runs):
        found.notes.append(f"{waiting} runs are unfinished. Their files have no checksums yet.")
    if reference := stored.get("reference"):
        found.notes.append("The reference result that is shown beside this study is taken as stored.")

    if unknown := _unknown_versions(folder, stored):
        found.faults += unknown
        return

    computed, earlier = summarise(study, reference), EARLIER_REPORTS.get(stored["report_version"])
    if earlier:
        computed = earlier.summary(computed, study)
        found.notes.append(
            f"The results were made with report version {stored['report_version']}, and were held to what that version "
            f"gives. The reports' sections {', '.join(earlier.changed_sections)} and the descriptions of the method "
            "have changed since, and were NOT compared: `klrepro report` makes them again."
        )
    found.faults += [f"{folder / SUMMARY}: {each}" for each in differences(stored, computed)]
    found.faults += report_faults(folder, study, reference, earlier)


def _unknown_versions(folder: Path, stored: Summary) -> list[str]:
    known = {"scorer_version": range(1, SCORER_VERSION + 1), "report_version": [*EARLIER_REPORTS, REPORT_VERSION]}
    return [
        f"{folder / SUMMARY}: {key} is {stored.get(key)!r}, which no klrepro up to this one has had. "
        "If a later one wrote it, upgrade."
        for key, versions in known.items()
        if type(stored.get(key)) is not int or stored[key] not in versions
    ]
