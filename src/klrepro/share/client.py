"""W&B's client, set up so that it never prompts and tells nothing about this machine."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from klrepro.util.errors import InputError

HOW_TO_LOG_IN = "Log in with `wandb login` (in a checkout, `./run wandb login`), or set WANDB_API_KEY."

_PATIENCE_SECONDS = 60
_UPLOAD_SECONDS = 600
_LOST_UPLOAD = re.compile(r'(?:filestream: fatal error|failed to log artifact)[^"]{0,80}')
_FORBIDDEN_IN_NAMES = "/\\#?%:"


@dataclass(frozen=True)
class Target:
    entity: str | None = None
    """None is the login's default."""
    project: str = "klrepro"

    def __post_init__(self) -> None:
        for kind, name in (("entity", self.entity), ("project", self.project)):
            if name is not None and (not name.strip() or len(name) > 128 or set(name) & set(_FORBIDDEN_IN_NAMES)):
                raise InputError(f"A W&B {kind} has 1 to 128 characters, and none of {' '.join(_FORBIDDEN_IN_NAMES)}")


def import_wandb(folder: Path | None = None) -> Any:
    """`folder` takes its logs and staged files. It reads these variables once, so this must be its first import."""
    os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_SILENT="true", WANDB_DISABLE_GIT="true")
    for name in ("WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_RESUME", "WANDB_CONFIG_PATHS", "WANDB_DOCKER"):
        os.environ.pop(name, None)  # of a surrounding job
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        os.environ.update(dict.fromkeys(("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), str(folder.resolve())))
    import wandb

    return wandb


def mode() -> str:
    """'online', unless the user chose otherwise by WANDB_MODE or `wandb offline`."""
    return _settings().mode


def has_login() -> bool:
    """Looks on this machine only."""
    settings = _settings()
    from wandb.errors import AuthenticationError
    from wandb.sdk.lib.wbauth import authenticate_session

    try:
        return (
            authenticate_session(host=settings.base_url, source="klrepro", prompt=False, update_session=False)
            is not None
        )
    except AuthenticationError as error:
        raise InputError(f"The W&B login cannot be used: {error} {HOW_TO_LOG_IN}") from None


def require_login() -> None:
    if not has_login():
        raise InputError(f"There is no W&B login. {HOW_TO_LOG_IN}")
    if mode() != "online":
        raise InputError(f"W&B is set to '{mode()}'. Unset WANDB_MODE, or run `wandb online`.")


@contextlib.contextmanager
def open_run(target: Target, id: str, **about: Any) -> Iterator[Any]:
    """The run with this id, continued if the server has it. The client's own `with` would print a traceback."""
    wandb = import_wandb()
    settings = wandb.Settings(
        host="",
        program="klrepro",
        program_abspath="",
        program_relpath="",
        console="off",
        save_code=False,
        disable_code=True,
        disable_git=True,
        x_disable_meta=True,
        x_disable_stats=True,
        x_disable_machine_info=True,
        x_save_requirements=False,
        init_timeout=_PATIENCE_SECONDS,
        finish_timeout=_UPLOAD_SECONDS,
        finish_timeout_raises=True,
    )
    resume = "allow" if mode() == "online" else None
    run = wandb.init(entity=target.entity, project=target.project, id=id, resume=resume, settings=settings, **about)
    exit_code, log = 1, Path(run.settings.log_internal)
    try:
        yield run
        exit_code = 0
    finally:
        run.finish(exit_code)
    # When it gives an upload up, the client says so only in its log.
    if log.exists() and (lost := _LOST_UPLOAD.search(log.read_text(errors="replace"))):
        raise ConnectionError(lost[0])


def _settings() -> Any:
    """Without wandb.setup(), which would start its service."""
    settings = import_wandb().Settings()
    settings.update_from_system_settings()
    settings.update_from_env_vars(os.environ)
    return settings
