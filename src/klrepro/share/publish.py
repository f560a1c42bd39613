"""`klrepro publish`: a study's finished runs, its summary and its report, on W&B."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from klrepro.analysis.results import RunResult
from klrepro.analysis.study import Study, analyse
from klrepro.analysis.summary import SUMMARY, summarise
from klrepro.report.browser import answer_rows
from klrepro.share.client import HOW_TO_LOG_IN, Target, import_wandb, open_run, require_login
from klrepro.share.curves import open_record, send_news
from klrepro.share.wandb_report import build_wandb_report, default_title
from klrepro.util.digests import digest_of_value
from klrepro.util.errors import InputError, KlreproError, brief
from klrepro.util.files import write_json
from klrepro.util.paths import study_folder
from klrepro.util.terminal import say

_MAX_TABLE_ROWS = 10_000  # W&B cuts a longer table without a word
_MAX_TITLE = 128
_COLUMNS = ("output", "strict", "lenient", "truncated")
_REFUSED = re.compile(r"\b40[13]\b|relogin|not logged in|permission denied|unauthorized", re.IGNORECASE)


def publish_study(
    folder: Path, target: Target, *, title: str | None = None, dry_run: bool = False, share: bool = False
) -> dict[str, Any]:
    study = analyse(folder)
    runs, title = [run for runs in study.ended.values() for run in runs], title or default_title(study)
    if not runs:
        raise InputError(f"{folder} has no finished run to publish.")
    if len(title) > _MAX_TITLE:
        raise InputError(f"A title has at most {_MAX_TITLE} characters.")
    found = {
        "title": title,
        "runs": [{"arm": run.arm, "seed": run.manifest.seed, "id": run.manifest.run_id} for run in runs],
        "unfinished": len(study.runs) + len(study.not_started) - len(runs),
        "url": None,
        "share_url": None,
    }
    # The client's own logs go with this folder, and so does any token in them. It sends the folder's name with each
    # artifact, so that is not under TMPDIR, which often holds a user's name.
    parent = "/tmp" if os.access("/tmp", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="klrepro-", dir=parent, ignore_cleanup_errors=True) as temporary:
        wandb = import_wandb(Path(temporary))
        if dry_run:
            build_wandb_report(study, target.entity or "your-entity", target.project, title)
            return found
        require_login()
        with _failures_explained(wandb):
            api = wandb.Api()
            target = replace(target, entity=target.entity or api.default_entity)
            if not target.entity:
                raise InputError("This login has no default entity. Name one with --entity.")
            for number, run in enumerate(runs, 1):
                say(f"Sending run {number}/{len(runs)}: {run.arm} seed {run.manifest.seed}")
                _send_run(wandb, run, target)
            _send_summary(wandb, study, target, title, Path(temporary))
            report = build_wandb_report(study, target.entity, target.project, title)
            earlier = (
                each.id for each in api.reports(f"{target.entity}/{target.project}") if each.display_name == title
            )
            report.id = next(earlier, "")
            report.save()
            return found | {"url": report.url, "share_url": report.enable_share_link() if share else None}


def describe_publication(found: dict[str, Any]) -> str:
    left_out = f" {found['unfinished']} unfinished runs are left out." * bool(found["unfinished"])
    if found["url"] is None:
        runs = "".join(f"\n  {run['arm']} seed {run['seed']}" for run in found["runs"])
        return f"Dry run.{left_out} It would send the summary, the report '{found['title']}' and these runs:{runs}"
    link = f"\nAnyone with this link can read the report and its project: {found['share_url']}" * bool(
        found["share_url"]
    )
    return f"Published {len(found['runs'])} runs.{left_out}\nThe report is {found['url']}{link}"


@contextlib.contextmanager
def _failures_explained(wandb: Any) -> Iterator[None]:
    try:
        yield
    except KlreproError:
        raise
    except Exception as error:  # the client raises its own types, its service's and plain ones
        if _REFUSED.search(str(error)):
            raise InputError(f"W&B refused the login, or its access to this project. {HOW_TO_LOG_IN}") from error
        raise KlreproError(
            f"W&B did not take everything ({brief(error)})\nPublish again: it goes on from what W&B has."
        ) from error
    finally:
        wandb.teardown()


def _send_run(wandb: Any, result: RunResult, target: Target) -> None:
    with open_record(result.record, target) as run:
        send_news(result.record, run, run.step)
        pairs = zip(answer_rows(result, 0), answer_rows(result, len(result.test) - 1), strict=True)
        rows = [[_encodable(cell) for cell in before + after[2:]] for before, after in pairs]
        columns = ["id", "gold", *(f"{name}_{when}" for when in ("before", "after") for name in _COLUMNS)]
        for number, start in enumerate(range(0, len(rows), _MAX_TABLE_ROWS), 1):
            table = wandb.Table(columns=columns, data=rows[start : start + _MAX_TABLE_ROWS])
            run.log({"answers" + f"-{number}" * (number > 1): table})


def _send_summary(wandb: Any, study: Study, target: Target, title: str, temporary: Path) -> None:
    name = str(study_folder(study.first.study, study.first.base))
    write_json(temporary / SUMMARY, summarise(study, None))
    with open_run(target, digest_of_value(title)[:12], name=f"{name}-summary", group=name, job_type="summary") as run:
        artifact = wandb.Artifact(
            re.sub(r"[^\w.-]", "-", f"{title}-summary", flags=re.ASCII)[-_MAX_TITLE:], type="summary"
        )
        artifact.add_file(str(temporary / SUMMARY), name=SUMMARY)
        run.log_artifact(artifact).wait()


def _encodable(cell: Any) -> Any:
    return cell.encode(errors="backslashreplace").decode() if isinstance(cell, str) else cell
