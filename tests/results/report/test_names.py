"""Any name stays text: in a label, in LaTeX, in CSV and in a legend."""

import shutil
import string
import subprocess
from dataclasses import replace
from functools import partial

import pytest
from matplotlib.figure import Figure

from klrepro.results.analysis.arms import average_arm
from klrepro.results.analysis.study import analyse
from klrepro.results.report.accuracy_charts import draw_by_epoch
from klrepro.results.report.drawing import render_chart
from klrepro.results.report.escaping import csv_text, latex_text
from klrepro.results.report.exports import main_table_as_latex
from klrepro.results.report.parts import Chart
from klrepro.results.report.phrases import arm_labels
from klrepro.util.terminal import printable
from records import SMALL, write_record

HOSTILE = [string.punctuation, r"\input{x}^^M%", "[1]*", "}\\\\&", "é ñ ş þ 中文 🙂 λ\u0301 \u202e\x00\n\n", "a--b?`''"]


@pytest.fixture(scope="module")
def study_of(tmp_path_factory):
    results = tmp_path_factory.mktemp("results")
    write_record(results)
    study = analyse(results / "mini")

    def renamed(*names):
        runs = [replace(study.runs[0], manifest=study.first.model_copy(update={"arm": name})) for name in names]
        arms = {run.arm: average_arm([run], 0.95) for run in runs}
        return replace(study, runs=runs, ended={run.arm: [run] for run in runs}, arms=arms)

    return renamed


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arm", "label"),
    [
        ("kl_ppo_lr_x3", "PPO with KL, learning rate x3"),
        ("target_0.02", "PPO with KL, target 0.02"),
        ("kl_ppo_strong_lr_x4", "PPO with KL, strong KL term, learning rate x4"),
    ],
)
def test_an_arms_label_spells_its_name_out(study_of, arm, label):
    assert arm_labels(study_of(arm)) == {arm: label}


@pytest.mark.quick
def test_arms_whose_labels_would_read_alike_stay_apart(study_of):
    assert arm_labels(study_of("_a", "a")) == {"_a": "PPO with KL, a (_a)", "a": "PPO with KL, a (a)"}


@pytest.mark.quick
def test_an_arm_is_labelled_for_what_it_ran_whatever_its_name(tmp_path):
    write_record(tmp_path, settings=f"{SMALL} kl.placement=none")
    assert arm_labels(analyse(tmp_path / "mini")) == {"kl_ppo": "PPO without KL"}


@pytest.mark.quick
def test_latex_gets_only_what_its_fonts_have():
    assert latex_text("é 中 a--b|") == r"\'{e} (U+4E2D) a-{}-b\textbar{}"


@pytest.mark.quick
def test_a_command_stays_text_in_latex():
    assert latex_text("\\input{a}%") == r"\textbackslash{}input\{a\}\%"


@pytest.mark.quick
def test_a_formula_stays_text_in_csv():
    assert csv_text("\t=1+1") == "'=1+1"


@pytest.mark.quick
def test_a_control_character_stays_text_in_the_terminal():
    assert printable("a\x1b[2J\r\n") == "a\\x1b[2J\\r\n"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_the_latex_table_compiles_with_any_name(tmp_path, study_of):
    (tmp_path / "main.tex").write_text(main_table_as_latex(study_of(*HOSTILE)))
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{main}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "-draftmode", "-interaction=nonstopmode", "paper"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
    assert "Missing character" not in (tmp_path / "paper.log").read_text(errors="replace")


@pytest.mark.quick
def test_a_name_that_starts_with_an_underscore_is_in_the_legend(study_of, monkeypatch):
    shown = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: shown.extend(figure.legends[0].get_texts()))
    render_chart(Chart("", "", partial(draw_by_epoch, study_of("_mine", "other"), None, "strict")), ["png"])
    assert [text.get_text() for text in shown] == ["_mine", "other"]
