"""Commands that present studies."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from klrepro.cli.common import AsJson, Entity, Project, show
from klrepro.util.errors import InputError
from klrepro.util.terminal import say

app = typer.Typer()

StudyFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A study's folder, or its archive.")]


@app.command()
def report(
    folder: StudyFolder,
    gsm8k: Annotated[Path | None, typer.Option(metavar="DIR", help="Show GSM8K's questions, from this folder.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where a packed study goes. By default results/unpacked/NAME.")
    ] = None,
    show_test: Annotated[bool, typer.Option("--show-test", help="End running.hide_test for this study.")] = False,
) -> None:
    """Write the summary and the reports again from the records, of an unfinished study too."""
    from klrepro.record import study_folder
    from klrepro.record.archive import ARCHIVE, is_packed
    from klrepro.results.report.render import HTML, headline, write_reports
    from klrepro.spec.tasks import TASKS
    from klrepro.tasks.prepare import load_splits
    from klrepro.tools.share.pack import unpack_study

    # Ids name their data set, so a study shows only its own questions.
    generated = [name for name, task in TASKS.items() if not task.files and "train" in task.sizes]
    problems = [problem for name in generated for problem in load_splits(name)["test"]]
    if gsm8k:
        problems += load_splits("gsm8k", gsm8k)["test"]
    if is_packed(folder):
        name = folder.resolve().parent.name if folder.name == ARCHIVE else folder.resolve().name.removesuffix(".zip")
        unpacked = out or Path("results/unpacked", name)
        unpack_study(folder, unpacked)
        folder = unpacked
    elif out:
        raise InputError(f"--out is for a packed study. The reports of {folder} go beside its records.")
    if show_test:
        study_folder.show_test(folder)
    say(headline(write_reports(folder, {problem.id: problem.question for problem in problems})))
    say(f"The report is {folder / HTML}")


@app.command()
def pack(
    folder: StudyFolder,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder, such as results/reference/paper.")],
    url: Annotated[str | None, typer.Option(help="Where the archive will be, if it is not committed.")] = None,
) -> None:
    """Put a study's records in one archive, with its summary, report and figures beside it."""
    from klrepro.record.archive import ARCHIVE
    from klrepro.tools.share.pack import pack_study

    pack_study(folder, out, url)
    say(f"The archive is {out / ARCHIVE}, of {(out / ARCHIVE).stat().st_size / 1e6:.1f} MB.")


@app.command()
def tabulate(
    folders: Annotated[
        list[str], typer.Argument(metavar="[LABEL=]DIR", help="A study's folder, an arm's, or a folder of studies.")
    ],
    baseline: Annotated[
        str | None, typer.Option(metavar="ROW", help="Pair the other rows with this one, by seed.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For the files. By default results/tabulated, or none with --json."),
    ] = None,
    as_json: AsJson = False,
    split: Annotated[Literal["test", "dev"], typer.Option(help="Which problems. Choose settings on dev.")] = "test",
) -> None:
    """Make a table and a figure over several studies, as Markdown, CSV and LaTeX."""
    from klrepro.tools.tabulate import command, output

    if not (out or as_json):
        out = Path("results/tabulated")
    show(command.tabulate(folders, baseline, out, split), lambda rows: output.as_markdown(rows).rstrip(), as_json)
    if out:
        say(f"The tables and the figure are in {out}")


@app.command()
def publish(
    folder: StudyFolder,
    entity: Entity = None,
    project: Project = "klrepro",
    title: Annotated[str | None, typer.Option(help="The report's title. One with the same title is updated.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Build it all and send nothing. Needs no login.")] = False,
    share: Annotated[bool, typer.Option("--share", help="Also print a link that anyone can open.")] = False,
    as_json: AsJson = False,
) -> None:
    """Upload a study's finished runs to W&B, build a Report and print its address."""
    from klrepro.spec.request import WandbTarget
    from klrepro.tools.share.publish import describe_publication, publish_study

    publication = publish_study(folder, WandbTarget(entity, project), title=title, dry_run=dry_run, share=share)
    show(publication, describe_publication, as_json)
