"""`klrepro score` and `klrepro compare`."""

from pathlib import Path
from typing import Any

from klrepro.analysis.samples import Sample, read_samples
from klrepro.tasks.lenient import lenient_score
from klrepro.tasks.strict import strict_answer, strict_score
from klrepro.util.errors import InputError

SCORERS = {"strict": strict_score, "lenient": lenient_score}


def score_file(path: Path) -> dict[str, Any]:
    return score_samples(read_samples(path))


def score_samples(samples: list[Sample]) -> dict[str, Any]:
    """A row without an id gets its number, from 0."""
    rows: list[dict[str, Any]] = [
        {"id": number if sample.id is None else sample.id}
        | {name: scorer(sample.output, sample.gold) for name, scorer in SCORERS.items()}
        for number, sample in enumerate(samples)
    ]
    return {
        "n": len(rows),
        **{name: sum(row[name] for row in rows) / len(rows) for name in SCORERS},
        "format_rate": sum(strict_answer(sample.output) is not None for sample in samples) / len(rows),
        "repeated_ids": len(rows) - len({row["id"] for row in rows}),
        "rows": rows,
    }


def describe_scores(scores: dict[str, Any]) -> str:
    text = "{n:,} answers: strict {strict:.2%}, lenient {lenient:.2%}, in format {format_rate:.2%}".format(**scores)
    repeats = f"\n{scores['repeated_ids']:,} rows repeat an earlier id, and each was counted."
    return text + repeats * bool(scores["repeated_ids"])


def compare_files(a: Path, b: Path, score: str) -> dict[str, Any]:
    first, second = _by_id(a), _by_id(b)
    for path, samples, other_path, others in ((a, first, b, second), (b, second, a, first)):
        if lonely := [sample for id, sample in samples.items() if id not in others]:
            raise InputError(
                f"The ids do not match: {len(lonely):,} of those in {path} are not in {other_path}. "
                f"The first is {lonely[0].id!r} ({lonely[0].place})."
            )
    for id, sample in first.items():
        if sample.gold != second[id].gold:
            golds = " and ".join(f"{each.gold} ({each.place})" for each in (sample, second[id]))
            raise InputError(f"The id {id!r} has two golds: {golds}.")

    from klrepro.protocol.intervals import mcnemar_p, paired_interval  # SciPy takes a while, so bad input goes first
    from klrepro.protocol.rules import load_protocol

    pairs = [tuple(SCORERS[score](each.output, each.gold) for each in (first[id], second[id])) for id in first]
    fixed, broken, confidence = pairs.count((False, True)), pairs.count((True, False)), load_protocol().confidence
    return {
        "n": len(pairs),
        "score": score,
        "a": sum(before for before, _ in pairs) / len(pairs),
        "b": sum(after for _, after in pairs) / len(pairs),
        "fixed": fixed,
        "broken": broken,
        "difference": (fixed - broken) / len(pairs),
        "confidence": confidence,
        "ci": list(paired_interval(fixed, broken, len(pairs), confidence)),
        "p": mcnemar_p(fixed, broken),
    }


def describe_comparison(found: dict[str, Any]) -> str:
    low, high = (100 * end for end in found["ci"])
    return (
        f"{found['n']:,} problems, {found['score']} score: A {found['a']:.2%}, B {found['b']:.2%}\n"
        f"B minus A: {100 * found['difference']:+.2f} points "
        f"({found['confidence']:.0%} interval {low:+.2f} to {high:+.2f})\n"
        f"Right only in B: {found['fixed']:,}; only in A: {found['broken']:,}; exact McNemar p = {found['p']:.3g}"
    )


def _by_id(path: Path) -> dict[str, Sample]:
    samples: dict[str, Sample] = {}
    for sample in read_samples(path):
        if sample.id is None:
            raise InputError(f"{sample.place}: there is no id, and compare pairs the rows by id.")
        if (earlier := samples.setdefault(str(sample.id), sample)) is not sample:
            raise InputError(f"{sample.place}: the id {sample.id!r} is a duplicate of that in {earlier.place}.")
    return samples
