"""What the targets verify and publish act on."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from klrepro.record.planned_runs import find_studies
from klrepro.share.client import require_login
from klrepro.util.errors import InputError
from klrepro.util.paths import study_folder
from klrepro.util.terminal import errors_as_messages
from klrepro.workflow.request import Request, read_request
from klrepro.workflow.scheduling import Jobs


def open_review(config: Mapping[str, Any], targets: Collection[str]) -> Jobs:
    with errors_as_messages():
        request = read_request(config)
        find_studies(reviewed_folder(request))
        if "publish" in targets:
            published_folder(request)
            require_login()
        return Jobs(dict(config), request.folders.scratch / "logs")


def reviewed_folder(request: Request) -> Path:
    """The named study, or else all results."""
    results = request.folders.results
    return results / study_folder(request.study, request.settings.get("base")) if request.study else results


def published_folder(request: Request) -> Path:
    """The user's own results come before the committed ones."""
    folder = reviewed_folder(request)
    studies = find_studies(folder)
    studies = [study for study in studies if study.parent == folder] or studies
    if len(studies) > 1:
        raise InputError(f"Say which to publish, with study=NAME and results=DIR: {', '.join(map(str, studies))}.")
    return studies[0]
