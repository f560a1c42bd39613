"""Commands that check results: ours, or anybody's."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from klrepro.cli.common import AsJson, show
from klrepro.util.terminal import say

app = typer.Typer()

_ANSWERS = "JSONL, JSON, CSV or parquet, with output and gold (or gts); up to 500 MB, gzipped or not."


@app.command()
def verify(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A study's folder, or a folder of studies.")],
    as_json: AsJson = False,
) -> None:
    """Score the stored answers again, and recompute the summary and the reports. Exit 1 if anything differs."""
    from klrepro.verify.study import FAILURE, LIMITS, describe_verifications, verify_all

    studies = verify_all(folder)
    ok = not any(study.faults for study in studies)
    found = {"ok": ok, "studies": list(map(asdict, studies)), "limits": LIMITS if ok else FAILURE}
    show(found, lambda _: describe_verifications(studies), as_json)
    raise typer.Exit(0 if ok else 1)


@app.command()
def score(file: Annotated[Path, typer.Argument(help=_ANSWERS)], as_json: AsJson = False) -> None:
    """Give a file of answers its strict and its lenient score."""
    from klrepro.analysis.answer_files import describe_scores, score_file

    show(score_file(file), describe_scores, as_json)


@app.command()
def compare(
    a: Annotated[Path, typer.Argument(help=_ANSWERS)],
    b: Annotated[Path, typer.Argument(help="Another, with the same ids.")],
    score: Annotated[Literal["strict", "lenient"], typer.Option(help="Which score to compare.")] = "strict",
    as_json: AsJson = False,
) -> None:
    """Compare two files of answers, paired on id: B minus A."""
    from klrepro.analysis.answer_files import compare_files, describe_comparison

    show(compare_files(a, b, score), describe_comparison, as_json)


@app.command()
def audit(
    log: Annotated[Path, typer.Argument(help="verl's console output, or its file logger's; up to 500 MB.")],
    baseline: Annotated[
        Path | None, typer.Option(metavar="LOG", help="A log to compare speed and memory with.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For the plots. By default results/audit/NAME, or none with --json."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the accuracy and KL in a verl log, and when the post's thresholds would have fired."""
    from klrepro.audit.findings import audit_log, describe_audit
    from klrepro.audit.log import read_log
    from klrepro.protocol.rules import load_protocol

    protocol, parsed = load_protocol(), read_log(log)
    found = audit_log(parsed, read_log(baseline) if baseline else None, protocol)
    show(found, lambda _: describe_audit(found, protocol), as_json)
    if out or not as_json:
        from klrepro.audit.plots import write_plots

        write_plots(parsed, protocol, out := out or Path("results/audit", log.stem))
        say(f"The plots are in {out}")
