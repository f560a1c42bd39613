"""Verifies a study's folder, or every study below a folder."""

from dataclasses import dataclass, field
from pathlib import Path

from klrepro.analysis.protocol import protocol_hash
from klrepro.analysis.study import Study, analyse
from klrepro.analysis.summary import REPORT_VERSION, SUMMARY, Summary, summarise
from klrepro.errors import KlreproError, brief
from klrepro.files import read_json
from klrepro.record.roster import find_studies
from klrepro.record.store import MANIFEST
from klrepro.scoring import SCORER_VERSION
from klrepro.verify.records import MALFORMED, record_faults
from klrepro.verify.reports import report_faults
from klrepro.verify.summary import differences

LIMITS = (
    "This shows that the results follow from the stored answers. It cannot show that the named model gave those "
    "answers, that no run was discarded unseen, or that a record was not rewritten together with its checksums. "
    "The figures' pictures are not compared."
)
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
    now = protocol_hash()
    found.faults += [
        f"{run.record.folder / MANIFEST}: the protocol has changed since this run, so its verdicts were not fixed in "
        f"advance. Its own protocol is that of commit {run.manifest.commit or 'unknown'}."
        for run in study.runs
        if run.manifest.protocol_hash != now
    ]
    if waiting := len(study.not_started) + sum(not run.has_ended for run in study.runs):
        found.notes.append(f"{waiting} runs are unfinished. Their files have no checksums yet.")
    if reference := stored.get("reference"):
        found.notes.append("The reference result that is shown beside this study is taken as stored.")

    other_scorer = _is_other_version(stored, "scorer", SCORER_VERSION, found)
    other_report = _is_other_version(stored, "report", REPORT_VERSION, found)
    for each in differences(stored, summarise(study, reference)):
        is_explained = (other_scorer and each.may_follow_the_scorer) or (
            other_report and each.may_follow_the_report_version
        )
        if not each.place.endswith("_version") or not is_explained:
            (found.notes if is_explained else found.faults).append(f"{folder / SUMMARY}: {each}")
    if not (other_scorer or other_report):
        found.faults += report_faults(folder, study, reference)


def _is_other_version(stored: Summary, what: str, ours: int, found: Verification) -> bool:
    theirs = stored.get(f"{what}_version")
    if type(theirs) is not int or theirs == ours:
        return False
    age, remedy = ("newer", "`klrepro report` makes them again") if theirs < ours else ("older", "upgrade klrepro")
    found.notes.append(
        f"The results were made with {what} version {theirs}, and this klrepro has the {age} version {ours}. "
        "Differences that this explains are noted, and are no sign of tampering. "
        f"The reports were NOT compared: {remedy}."
    )
    return True
