"""What the audit says and draws of a log, and when it names the post."""

import pytest

from klrepro.results.claims.protocol import load_protocol
from klrepro.tools.audit.command import audit_file
from klrepro.tools.audit.findings import describe_runs
from logs import ACCURACY, config, step

STEPS = "".join(
    step(number, critic__kl=0.1, actor__ppo_kl=0.1, timing_s__update_actor=30, **{ACCURACY: 0.5}) for number in (1, 2)
)
QUICKSTART = "Qwen/Qwen2.5-0.5B-Instruct"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def drawn(log, monkeypatch):
    """Gives the lines of each chart of a log, by label."""
    from matplotlib.figure import Figure

    charts = {}

    def note_lines(chart):
        axes = Figure().subplots()
        chart.draw(axes)
        charts[chart.name] = {line.get_label(): list(line.get_ydata()) for line in axes.lines}
        return {}

    def drawn(text):
        log.write_text(text)
        audit_file(log, None, log.parent / "plots", load_protocol())
        return charts

    monkeypatch.setattr("klrepro.results.report.drawing.render_chart", note_lines)
    return drawn


@pytest.mark.quick
@pytest.mark.parametrize(
    ("text", "is_about_it"),
    [
        pytest.param(config() + STEPS, True, id="its model"),
        pytest.param(config(adv_estimator="grpo") + STEPS, True, id="its model under GRPO"),
        pytest.param(config().replace("gsm8k", "math") + STEPS, True, id="only scored on GSM8K"),
        pytest.param((config() + STEPS).replace("gsm8k", "math"), False, id="other data"),
        pytest.param(config("Qwen/Qwen2.5-7B-Instruct") + STEPS, False, id="another model"),
        pytest.param(config(QUICKSTART) + STEPS, True, id="its origin"),
        pytest.param(config(QUICKSTART, adv_estimator="grpo") + STEPS, False, id="its origin's model under GRPO"),
        pytest.param(STEPS, False, id="no config"),
    ],
)
def test_only_a_log_about_the_post_hears_of_it(log, drawn, text, is_about_it):
    labels = list(drawn(text)["kl"])
    found = audit_file(log, log, None, load_protocol())
    words = describe_runs(found, load_protocol())
    assert found["about_the_post"] == is_about_it
    for word in ("post", "claim", "limit", "over 0.05", "warm-up"):
        assert (word in words) == is_about_it, word
    assert any("post" in label for label in labels) == is_about_it
    assert found["reference_kl"]["first_over"]["0.05"] == 1


@pytest.mark.quick
@pytest.mark.parametrize(
    ("chart", "name", "passed_over"),
    [
        ("reward", "critic/score/mean", "critic/rewards/mean"),
        ("reward", "critic/rewards/mean", "critic/rewards/max"),
        ("length", "response_length/mean", "prompt_length/mean"),
        ("entropy", "actor/entropy", "actor/entropy_loss"),
        ("entropy", "actor/entropy_loss", "actor/pg_loss"),
        ("entropy", "actor/entropy_per_token", "actor/entropy"),
    ],
)
def test_a_metric_is_drawn_under_its_old_or_new_name(drawn, chart, name, passed_over):
    charts = drawn(step(1, **{name: 0.25, passed_over: 9}) + step(2, **{name: 0.5, passed_over: 9}))
    assert charts.pop(chart) == {name: [0.25, 0.5]}
    assert not any(charts.values())


@pytest.mark.quick
def test_a_metric_that_is_not_finite_has_no_value(log):
    log.write_text(step(1, actor__entropy=0.5) + step(2, actor__entropy=float("nan")))
    found = audit_file(log, None, None, load_protocol())
    assert found["entropy"] == {"metric": "actor/entropy", "first": 0.5, "last": None}
    assert found["reward"] is None
