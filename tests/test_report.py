import subprocess
import sys

import pytest
from markdown_it import MarkdownIt

from klrepro.record.manifest import Source
from klrepro.report.render import write_reports
from klrepro.terminal import printable
from records import write_record


def test_the_summary_scores_the_stored_answers(tmp_path):
    write_record(tmp_path, arm="grpo", strict=(2, 8))
    write_record(tmp_path, seed=10, strict=(2, 4))
    write_record(tmp_path, seed=2, strict=(2, 6))
    summary = write_reports(tmp_path / "mini")
    assert [summary[key] for key in ("format", "study", "model", "dataset")] == [1, "mini", "mini", "generated"]
    assert [(run["arm"], run["seed"]) for run in summary["runs"]] == [("kl_ppo", 2), ("kl_ppo", 10), ("grpo", 1)]
    assert summary["runs"][0]["epochs"][1] == {"epoch": 1, "n": 10, "strict": 0.6, "lenient": 0.7, "truncated": 0}
    assert summary["arms"][0]["epochs"][1]["strict"] == pytest.approx(0.5)
    for name in ("report.md", "report.html"):
        text = (tmp_path / "mini" / name).read_text()
        assert text.index("NOT TESTED") < text.index("80.0% (49.0 to 94.3)")
    assert (tmp_path / "mini/figures/accuracy.png").read_bytes().startswith(b"\x89PNG")


def test_an_unfinished_run_is_shown_but_not_averaged(tmp_path):
    write_record(tmp_path, strict=(2,), epochs=1, status="unfinished", model=Source(name="earlier", revision="1"))
    write_record(tmp_path, seed=2)
    summary = write_reports(tmp_path / "mini")
    assert [run["status"] for run in summary["runs"]] == ["unfinished", "complete"]
    assert (summary["model"], summary["arms"][0]["seeds"]) == ("mini", [2])
    assert "1 of 2 runs are not complete" in (tmp_path / "mini/report.md").read_text()


def test_names_stay_text(tmp_path):
    name = "<script>x</script> | [a](b) *c* _d_ `e` &amp;"
    write_record(tmp_path, model=Source(name=name, revision="1"))
    write_reports(tmp_path / "mini")
    assert "<script>" not in (tmp_path / "mini/report.html").read_text()
    rendered = MarkdownIt().enable("table").render((tmp_path / "mini/report.md").read_text())
    assert "<td>&lt;script&gt;x&lt;/script&gt; | [a](b) *c* _d_ `e` &amp;amp; at 1</td>" in rendered
    assert printable("a\x1b[2J\r\n") == "a\\x1b[2J\\r\n"


def test_planning_and_reporting_import_neither_torch_nor_verl(tmp_path):
    write_record(tmp_path)
    program = (
        "import pathlib, sys; from klrepro.report.render import write_reports; from klrepro.recipe.plan import *;"
        "write_reports(pathlib.Path('mini')); make_plan('mini'); print({'torch', 'verl', 'ray'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "set()\n"
