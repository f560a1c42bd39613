"""The default study in an empty folder, with the training of its starting model."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import ROOT, Figure, run_python
from klrepro.util.files import read_json


def reproduce(gsm8k: Path) -> Iterator[Figure]:
    where = ["--snakefile", str(ROOT / "Snakefile"), "--directory", "study"]
    seconds, _ = run_python("-m", "snakemake", *where, "--cores", "all", "reproduce")
    yield Figure("the default reproduce", seconds / 60, "minutes", at_most=15)
    for run in read_json(Path("study/results/mini/summary.json"))["runs"]:
        first, last = run["epochs"][0], run["epochs"][-1]
        detail = "; ".join(f"{score} {first[score]:.1%} to {last[score]:.1%}" for score in ("strict", "lenient"))
        rise = 100 * (last["strict"] - first["strict"])
        yield Figure(f"the rise of {run['arm']}", rise, "points", at_least=15, detail=f"{detail}.")
