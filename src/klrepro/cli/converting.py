"""Commands that go from and to plain verl."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from klrepro.cli.common import AsJson, Gsm8k, show
from klrepro.cli.running import Assignments, Mbpp

app = typer.Typer()


@app.command("import")
def import_from_verl(
    script: Annotated[Path, typer.Argument(help="A launch script, a list of overrides, or Hydra's overrides.yaml.")],
    out: Annotated[Path, typer.Option(metavar="STUDY.yaml", help="The new study file.")],
    as_json: AsJson = False,
) -> None:
    """Turn a plain verl command into a study file, without running it."""
    from klrepro.convert.importing import describe_import, import_script

    found = import_script(script, out)
    show(asdict(found), lambda _: describe_import(found), as_json)


@app.command()
def export(
    study: Annotated[str, typer.Argument(help="A packaged study, or your own FILE.yaml.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")],
    arm: Annotated[str | None, typer.Option(help="Which arm, if the study has several.")] = None,
    assignments: Assignments = None,
    gsm8k: Gsm8k = None,
    mbpp: Mbpp = None,
    as_json: AsJson = False,
) -> None:
    """Write an arm as prepared data and a plain verl script."""
    from klrepro.convert.exporting import export_arm
    from klrepro.recipe.load import parse_settings
    from klrepro.util.paths import Folders

    found = export_arm(study, arm, out, parse_settings(assignments or []), Folders(gsm8k=gsm8k, mbpp=mbpp))
    lines = [f"Wrote {found.script}. It does without:", *(f"- {loss}" for loss in found.losses)]
    show(asdict(found), lambda _: "\n".join(lines), as_json)
