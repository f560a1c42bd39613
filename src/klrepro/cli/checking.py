"""Commands that check results: ours, or anybody's."""

import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from klrepro.cli.common import AsJson, GraderName, show, with_task_folders
from klrepro.util.errors import InputError
from klrepro.util.terminal import say

app = typer.Typer()

_ANSWERS = "JSONL, JSON, CSV or parquet, with outputs and golds; up to 500 MB, gzipped or not."

OutputColumn = Annotated[str | None, typer.Option(metavar="NAME", help="The column with the model's text.")]
GoldColumn = Annotated[str | None, typer.Option(metavar="NAME", help="The column with the right answer.")]
IdColumn = Annotated[str | None, typer.Option(metavar="NAME", help="The column that names the problem.")]


@app.command()
def verify(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A study's folder or archive, or a folder of them.")],
    as_json: AsJson = False,
    grader: Annotated[
        str | None, typer.Option(metavar="code|FILE.py:FUNCTION", help="Run this grader again, which runs code.")
    ] = None,
) -> None:
    """Score the stored answers again, and recompute the summary and the reports. Exit 1 if anything differs."""
    from klrepro.results.verify.study import FAILURE, LIMITS, describe_verifications, verify_all

    studies = verify_all(folder, grader)
    ok = not any(study.faults for study in studies)
    result = {"ok": ok, "studies": list(map(asdict, studies)), "limits": LIMITS if ok else FAILURE}
    show(result, lambda _: describe_verifications(studies), as_json)
    raise typer.Exit(0 if ok else 1)


@app.command()
@with_task_folders()
def replicate(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder, or a study's folder or archive.")],
    arm: Annotated[str | None, typer.Option(help="Which arm of a study. By default the first.")] = None,
    seed: Annotated[int | None, typer.Option(help="Which seed. By default the lowest.")] = None,
    model: Annotated[Path | None, typer.Option(metavar="DIR", help="The starting model, if it was a folder.")] = None,
    files: Annotated[
        Path, typer.Option(metavar="DIR", help="Where the run's own problems are, and code that its record lacks.")
    ] = Path(),
    trust: Annotated[bool, typer.Option("--trust", help="Run the code that the record names.")] = False,
    scratch: Annotated[Path, typer.Option(metavar="DIR", help="Where the new run goes.")] = Path("scratch"),
    as_json: AsJson = False,
    *,
    task_folders: Mapping[str, Path],
) -> None:
    """Train a stored run again, and compare every answer and loss. Exit 1 if one that should repeat does not."""
    from klrepro.models.prepare import quiet_hub
    from klrepro.tools import replicate as command
    from klrepro.util.paths import Folders

    quiet_hub(progress_bars=sys.stderr.isatty())
    folders = Folders(scratch=scratch, tasks=task_folders)
    replication = command.replicate(command.ReplicateOptions(folder, arm, seed, model, files, trust, folders))
    show({"ok": replication.ok, **asdict(replication)}, lambda _: command.describe_replication(replication), as_json)
    raise typer.Exit(0 if replication.ok else 1)


@app.command()
def leaderboard(
    folders: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="DIR", help="A study's folder or archive, or a folder of them. By default results/skill."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Rank your entries of the study skill among the reference ones. Exit 1 if one in a DIR is refused."""
    from klrepro.tools.leaderboard.ranking import describe_leaderboard, make_leaderboard
    from klrepro.tools.leaderboard.rules import BenchmarkRules

    board = make_leaderboard(folders or [], BenchmarkRules.of())
    show(asdict(board), lambda _: describe_leaderboard(board), as_json)
    raise typer.Exit(0 if board.ok else 1)


@app.command()
def score(
    file: Annotated[Path, typer.Argument(help=_ANSWERS)],
    as_json: AsJson = False,
    output_column: OutputColumn = None,
    gold_column: GoldColumn = None,
    id_column: IdColumn = None,
    grader: GraderName = "number",
) -> None:
    """Give a file of answers its strict and its lenient score; with repeated ids, also pass@k and the majority vote."""
    from klrepro.tools.answer_files import describe_scores, score_file
    from klrepro.tools.answer_rows import Columns

    show(score_file(file, Columns(output_column, gold_column, id_column), grader), describe_scores, as_json)


@app.command()
def compare(
    a: Annotated[Path, typer.Argument(help=_ANSWERS)],
    b: Annotated[Path, typer.Argument(help="Another, with the same ids.")],
    score: Annotated[Literal["strict", "lenient"], typer.Option(help="Which score to compare.")] = "strict",
    as_json: AsJson = False,
    output_column: OutputColumn = None,
    gold_column: GoldColumn = None,
    id_column: IdColumn = None,
    grader: GraderName = "number",
) -> None:
    """Compare two files of answers, paired on id: B minus A."""
    from klrepro.tools.answer_files import compare_files, describe_comparison
    from klrepro.tools.answer_rows import Columns

    columns = Columns(output_column, gold_column, id_column)
    show(compare_files(a, b, score, columns, grader), describe_comparison, as_json)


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
    more: Annotated[
        list[Path] | None, typer.Argument(metavar="LOG", help="With --versus: more logs of the same arm.")
    ] = None,
    versus: Annotated[
        list[Path] | None,
        typer.Option(metavar="LOG", help="A log of a second arm, or a folder of them. Repeatable."),
    ] = None,
    step: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="With --versus: the step to compare. By default the last that half of each arm has."
        ),
    ] = None,
    entry: Annotated[bool, typer.Option("--entry", help="Print entries for the published runs.")] = False,
    show_test: Annotated[bool, typer.Option("--show-test", help="Also for a run with running.hide_test.")] = False,
) -> None:
    """Show and draw a verl log's accuracy, reward, length, entropy and KL. Or compare two arms of logs."""
    from klrepro.results.claims.protocol import load_protocol
    from klrepro.tools.audit.arms import describe_arms
    from klrepro.tools.audit.command import audit_arms, audit_file
    from klrepro.tools.audit.entries import draft_entries
    from klrepro.tools.audit.findings import describe_runs

    protocol = load_protocol()
    if more and not versus:
        raise InputError("Several logs are one arm's seeds. Name the other arm's with --versus, or audit one log.")
    if step is not None and not versus:
        raise InputError("--step chooses where two arms are compared. Name the other arm's logs with --versus.")
    is_versus_misused = versus and (baseline or out)
    is_entry_misused = entry and (baseline or out or versus or as_json)
    if is_versus_misused or is_entry_misused:
        raise InputError("--versus goes only with --step and --json, and --entry with no other option.")
    if versus:
        show(audit_arms([log, *(more or [])], versus, protocol, show_test, step), describe_arms, as_json)
        return
    if entry:
        print(draft_entries(log), end="")
        return
    plots = out or (None if as_json else Path("results/audit", log.stem))
    show(audit_file(log, baseline, plots, protocol, show_test), lambda runs: describe_runs(runs, protocol), as_json)
    if plots:
        say(f"The plots are in {plots}")


@app.command()
def evidence(
    fetch: Annotated[bool, typer.Option("--fetch", help="Download each log, and derive its entry again.")] = False,
    logs: Annotated[Path | None, typer.Option(metavar="DIR", help="The same, from a folder of the logs.")] = None,
    mirror: Annotated[
        str | None, typer.Option(metavar="URL", help="Fetch from URL/OWNER/REPOSITORY/COMMIT/PATH, not from GitHub.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show other people's runs, and what they say of each claim. Exit 1 if a log does not bear its entry out."""
    from klrepro.results.claims.evidence import evidence_as_object, evidence_as_text
    from klrepro.results.claims.protocol import load_protocol
    from klrepro.results.claims.published_runs import load_published_runs
    from klrepro.tools.audit.entries import GITHUB_FILES, check_by_fetching, check_in_folder, describe_checks

    if logs and (fetch or mirror):
        raise InputError("Pass either --logs or --fetch.")
    published = load_published_runs()
    protocol = load_protocol()
    result = evidence_as_object(published, protocol)
    if not (logs or fetch or mirror):
        show(result, lambda _: evidence_as_text(published, protocol), as_json)
        return
    entries = published.entries
    checks = check_in_folder(entries, logs) if logs else check_by_fetching(entries, mirror or GITHUB_FILES)
    show(result | {"checks": list(map(asdict, checks))}, lambda _: describe_checks(checks), as_json)
    statuses = {check.status for check in checks}
    raise typer.Exit(0 if "confirmed" in statuses and "differs" not in statuses else 1)
