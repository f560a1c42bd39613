"""How a log is split into runs, what is made of cut or wrapped lines, and where the plots may go."""

import textwrap

import pytest

from klrepro.results.claims.protocol import load_protocol
from klrepro.tools.audit.command import audit_file
from klrepro.util.errors import InputError
from logs import ACCURACY, config, said, step

pytestmark = pytest.mark.quick

IN_THE_LOSS = {"use_kl_loss": True, "kl_loss_coef": 0.01, "kl_loss_type": "low_var_kl"}
WHOLE = "step:{} - actor/ppo_kl:0.002 - perf/total_num_tokens:123456 - timing_s/step:40.5 - " + ACCURACY + ":{}"


@pytest.fixture
def audit(tmp_path):
    def audit(text):
        (tmp_path / "log").write_text(text)
        return audit_file(tmp_path / "log", None, None, load_protocol())

    return audit


def run(*scores, first=0):
    """Step 0 only validates."""
    text = ""
    for number, score in enumerate(scores, first):
        training = {"critic__kl": 0.01} if number else {}
        text += step(number, **training, **{ACCURACY: score})
    return text


def of_each_run(found, key):
    return [audited[key] for audited in found["runs"]]


def wrap_at_spaces(line, width):
    return textwrap.wrap(line, width, break_on_hyphens=False, break_long_words=False)


def wrap_at_a_column(line, width):
    return [line[start : start + width] for start in range(0, len(line), width)]


@pytest.mark.parametrize(
    ("settings", "algorithm", "kl"),
    [
        ({}, "PPO", "kl in the reward, fixed 0.001"),  # before use_kl_in_reward existed
        ({"use_kl_in_reward": False}, "PPO", "none"),
        ({"adv_estimator": "grpo", "actor": IN_THE_LOSS}, "GRPO", "low_var_kl in the loss, fixed 0.01"),
    ],
)
def test_the_config_says_what_was_run(audit, settings, algorithm, kl):
    found = audit(config(**settings) + run(0.139, 0.5))
    assert found["model"] == "Qwen2.5-7B"
    assert found["algorithm"] == algorithm
    assert found["kl"] == kl
    assert found["data"] == "gsm8k"
    assert found["claim"]["finding"] == "unlikely"


def test_a_config_with_a_warning_in_it_and_no_last_line_is_read(audit):
    lines = config().splitlines(keepends=True)
    lines[2:2] = [said("a.py:8: RuntimeWarning: {\n  from vllm import x"), "(pid=9) another process\n"]
    assert audit("".join(lines[:-1]) + run(0.36))["model"] == "Qwen2.5-7B"


@pytest.mark.parametrize("between", ["", config(), config() + config()], ids=["nothing", "config", "failed launch"])
def test_a_second_run_does_not_hide_the_first(audit, between):
    found = audit(config() + run(0.1, 0.2, 0.3, 0.9) + between + run(0.15, 0.25))
    assert of_each_run(found, "steps") == [3, 1]
    assert of_each_run(found, "restarts") == [0, 0]
    assert of_each_run(found, "start") == [0.1, 0.15]
    assert of_each_run(found, "end") == [0.9, 0.25]
    assert found["steps"] == 1


@pytest.mark.parametrize(("model", "steps"), [("Qwen/Qwen2.5-7B", [4]), ("another", [3, 2])])
def test_a_resume_of_the_same_model_is_one_run(audit, model, steps):
    found = audit(config() + run(0.1, 0.2, 0.3, 0.4) + config(model) + run(0.5, 0.6, first=3))
    assert of_each_run(found, "steps") == steps


@pytest.mark.parametrize("form", [WHOLE, '{{"step": {}, "data": {{"actor/ppo_kl": 0.002, "' + ACCURACY + '": {}}}}}'])
def test_no_value_is_taken_from_a_line_cut_anywhere(audit, form):
    first = form.format(1, 0.36) + "\n"
    last = form.format(2, 0.56)
    for length in range(8, len(last)):
        found = audit(first + last[:length])
        assert found["steps"] == 1, last[:length]
        assert found["end"] == 0.36, last[:length]
        assert [unread["line"] for unread in found["unread"]] == [2], last[:length]
    whole = audit(first + last)
    assert whole["end"] == 0.56
    assert whole["unread"] == []


def test_a_cut_final_score_is_named(audit, capsys):
    found = audit(run(0.36, 0.4) + said(f"\"Final validation metrics: {{'{ACCURACY}': 0.5"))
    assert found["end"] == 0.4
    assert "line 3" in capsys.readouterr().err


@pytest.mark.parametrize("width", [40, 60, 80, 100])
@pytest.mark.parametrize("wrap", [wrap_at_spaces, wrap_at_a_column])
def test_a_wrapped_log_reads_as_the_whole_one(audit, width, wrap):
    first = f"(TaskRunner pid=1) {WHOLE.format(1, 0.36)}"
    second = f"(TaskRunner pid=1) {WHOLE.format(2, 0.56)}"
    pieces = wrap(first, width) + wrap(second, width)
    assert audit("\n".join(pieces) + "\n") == audit(f"{first}\n{second}\n")


def test_a_supervised_log_is_not_read_as_rl(audit):
    supervised = step(1, train__loss=0.7) + step(2, val__loss=0.411)
    with pytest.raises(InputError, match="supervised"):
        audit(supervised)
    found = audit(supervised + run(0.1, 0.2))
    assert of_each_run(found, "steps") == [1]
    assert [unread["line"] for unread in found["unread"]] == [1, 2]


def test_a_score_under_val_aux_counts_unless_there_is_a_core_one(audit):
    old = {"val-aux/openai/gsm8k/reward/mean@1": 0.25}
    assert audit(step(0, **old) + step(1, actor__ppo_kl=0.0, **old, **{ACCURACY: 0.5}))["validation"] == [
        {"step": 0, "source": "openai/gsm8k", "score": 0.25},
        {"step": 1, "source": "openai/gsm8k", "score": 0.5},
    ]


def test_the_plots_replace_no_file_of_the_users(tmp_path):
    (tmp_path / "log").write_text(run(0.1, 0.2))
    (tmp_path / "kl.png").write_text("mine")
    with pytest.raises(InputError, match=r"kl\.png"):
        audit_file(tmp_path / "log", None, tmp_path, load_protocol())
    assert (tmp_path / "kl.png").read_text() == "mine"
