"""summary.json: a study's scores and verdicts, computed from its records alone."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from klrepro.analysis.arms import gains
from klrepro.analysis.outside import Reevaluation
from klrepro.analysis.results import RunResult
from klrepro.analysis.study import Study
from klrepro.analysis.verdicts import judge_claims
from klrepro.record import FORMAT
from klrepro.record.scores import scorer_version_of
from klrepro.util.errors import InputError
from klrepro.util.files import read_json
from klrepro.util.paths import REFERENCE_RESULTS, study_folder

SUMMARY = "summary.json"

# Raise this whenever the same records and scores would give another summary or other words in the report.
REPORT_VERSION = 2

Summary = dict[str, Any]


def summarise(study: Study, reference: Summary | None) -> Summary:
    first = study.first
    summary = {
        "format": FORMAT,
        "study": first.study,
        "base": first.base,
        "model": first.model.name,
        "dataset": first.dataset.name,
        "dataset_revision": first.dataset.revision,
        "scorer_version": scorer_version_of(study.runs[0].record.folder.parents[1]),
        "report_version": REPORT_VERSION,
        "confidence": study.protocol.confidence,
        "protocol_changed": study.protocol_changed,
        "runs": [_run(run, study) for run in study.runs],
        "not_started": [{"arm": arm, "seed": seed} for arm, seed in study.not_started],
        "not_run": study.not_run,
        "arms": [asdict(arm) | ({} if study.trains else {"gain": None}) for arm in study.arms.values()],
        "comparisons": [asdict(comparison) for comparison in study.comparisons],
        "collapse": [asdict(risk) for risk in study.collapse],
        "baseline": study.baseline and asdict(study.baseline),
        "reevaluations": [_reevaluation(each) for each in study.reevaluations],
        "sampled": study.sampled,
        "transfer": study.transfer,
        "claims": [asdict(claim) for claim in judge_claims(study)],
        "reference": reference,
    }
    return json.loads(json.dumps(summary))  # as it reads back: lists for tuples


def find_reference(study: Study, folder: Path) -> Summary | None:
    """The arms of the committed result for the same study, model and problems."""
    first = study.first
    path = REFERENCE_RESULTS / study_folder(first.study, first.base) / SUMMARY
    if not path.exists() or path.parent.resolve() == folder.resolve():
        return None
    theirs = read_json(path)
    if (theirs.get("model"), theirs.get("dataset_revision")) != (first.model.name, first.dataset.revision):
        return None
    if not isinstance(theirs.get("arms"), list):
        raise InputError(f"{path} is damaged: it has no arms.")
    return {"arms": [{key: arm[key] for key in ("arm", "seeds", "epochs")} for arm in theirs["arms"]]}


def _run(run: RunResult, study: Study) -> Summary:
    training = asdict(run.training)
    costs = training.pop("costs")
    return {
        "arm": run.manifest.arm,
        "seed": run.manifest.seed,
        "status": run.manifest.status,
        "collapsed": run.has_collapsed(study.protocol.collapse_rule),
        "epochs": [{"epoch": epoch} | scored.shares() | costs[epoch] for epoch, scored in enumerate(run.test)],
        "dev_epochs": [{"epoch": epoch} | scored.shares() for epoch, scored in enumerate(run.dev)],
        "gain": asdict(gains([run], study.protocol.confidence)) if run.test and study.trains else None,
        "skipped_each_epoch": run.manifest.skipped_each_epoch,
        **training,
        **_mid_epoch(run),
    }


def _mid_epoch(run: RunResult) -> Summary:
    """These keys are only there with eval_every, so summaries from before that setting still verify."""
    if not run.mid_epoch:
        return {}
    return {
        "mid_epoch": [{"step": each.step} | each.test.shares() for each in run.mid_epoch],
        "dev_mid_epoch": [{"step": each.step} | each.dev.shares() for each in run.mid_epoch],
    }


def _reevaluation(reevaluation: Reevaluation) -> Summary:
    """Likewise, `problems` is only there for a sample."""
    return {key: value for key, value in asdict(reevaluation).items() if value is not None}
