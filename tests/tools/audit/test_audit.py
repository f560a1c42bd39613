"""What the audit finds in each of verl's log formats, and against a baseline."""

import functools
import json
import os
import pprint
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from klrepro.results.claims.protocol import load_protocol
from klrepro.tools.audit.findings import audit_log
from klrepro.util.errors import InputError
from klrepro.verl.logs.log import read_logs
from logs import ACCURACY, said, step
from records import planned

BAR = "\rTraining Progress:  50%|\u2588\u2588  | 1/2 [00:09<00:09,  9.0s/it]"


@pytest.fixture
def audit(tmp_path):
    def read(name, text):
        (tmp_path / name).write_text(text)
        return read_logs(tmp_path / name)[-1]

    def audit(text, baseline=None):
        baseline_log = read("baseline", baseline) if baseline else None
        found = audit_log(read("log", text), baseline_log, load_protocol())
        return json.loads(json.dumps(found, allow_nan=False))

    return audit


def scores(found):
    return [(entry["step"], entry["source"], entry["score"]) for entry in found["validation"]]


def test_the_tests_write_a_step_as_verl_does():
    from verl.utils.logger.aggregate_logger import concat_dict_to_str

    metrics = {"actor/a": 1, "b": 1e-05, "c": np.float64(0.25), "d": np.float32(0.0625), "e": float("nan")}
    assert step(3, **metrics) == said(concat_dict_to_str(metrics, 3))


@pytest.mark.quick
def test_a_console_log_of_today_is_read(audit):
    initial = {
        "val-aux/openai/gsm8k/reward/mean@1": 0.9,
        ACCURACY: np.float64(0.25),
        "val-core/math/reward/mean@1": 0.125,
    }
    first, *rest = said(pprint.pformat(f"Initial validation metrics: {initial}")).splitlines(keepends=True)
    log = [first, "(WorkerDict pid=8) 'a line': 0.5}\n", *rest]
    for number, kl in enumerate([np.float64(1e-05), 0.01, np.float32(0.0625), float("nan")], 1):
        log += [BAR, step(number, actor__reward_kl_penalty=kl, actor__ppo_kl=-0.02 * number, actor__grad_norm=kl)]
    found = audit("".join(log) + said(pprint.pformat(f"Final validation metrics: { ({ACCURACY: 0.5}) }")))
    assert scores(found) == [(0, "math", 0.125), (0, "openai/gsm8k", 0.25), (4, "openai/gsm8k", 0.5)]
    first_over = {"0.005": 2, "0.015": 3, "0.05": 3}
    assert found["reference_kl"] == {
        "metric": "actor/reward_kl_penalty",
        "median": 0.01,
        "max": 0.0625,
        "first_over": first_over,
    }
    assert found["steps"] == 4
    assert found["ppo_kl"]["first_over"]["0.05"] == 3
    assert found["first_not_finite"] == 4


@pytest.mark.quick
def test_a_console_log_of_2024_is_read(audit):
    found = audit(
        "\x1b[2m\x1b[36m(main_task pid=1)\x1b[0m "
        "\"Initial validation metrics: {'test_score/openai/gsm8k': 0.00076}\"\r\n"
        "(main_task pid=1) step:0 - critic/kl:-0.000 - critic/lr(1e-4):0.100 - timing/update_actor:19.000\r\n"
        "(main_task pid=1) step:1 - critic/kl:0.006 - timing/update_actor:20.659 - val/test_score/openai/gsm8k:0.458"
        "\x1b[32m [repeated 2x across cluster]\x1b[0m\r\n"
        "(main_task pid=1) \"Final validation metrics: {'val/test_score/openai/gsm8k': 0.5686}\"\r\n"
    )
    assert scores(found) == [(0, "openai/gsm8k", 0.00076), (1, "openai/gsm8k", 0.458), (2, "openai/gsm8k", 0.5686)]
    assert found["reference_kl"]["first_over"] == {"0.005": 1, "0.015": None, "0.05": None}
    assert found["reference_kl"]["metric"] == "critic/kl"
    assert found["update_seconds"]["first_over"] == {"20": 1}


def test_the_log_of_verls_file_logger_is_read(tmp_path, monkeypatch, audit):
    from verl.utils.tracking import FileLogger

    monkeypatch.setenv("VERL_FILE_LOGGER_PATH", str(tmp_path / "file.jsonl"))
    logger = FileLogger("a project", "an experiment")
    logger.log({ACCURACY: 0.25}, 0)
    logger.log({"actor/kl_loss": np.float64(0.02), "critic/kl": 0.0, "actor/grad_norm": float("nan")}, 1)
    logger.finish()
    found = audit((tmp_path / "file.jsonl").read_text() + '{"step": 2, "da')
    assert found["steps"] == 1
    assert scores(found) == [(0, "openai/gsm8k", 0.25)]
    assert found["first_not_finite"] == 1
    assert found["reference_kl"]["metric"] == "actor/kl_loss"


@pytest.mark.quick
def test_after_a_restart_only_the_surviving_steps_count(audit):
    before = [step(number, critic__kl=kl, **{ACCURACY: 0.1}) for number, kl in enumerate([0.0, 0.0, 0.1, 0.1], 1)]
    resumed = said(f"\"Initial validation metrics: {{'{ACCURACY}': 0.2}}\"")
    found = audit("".join([*before, resumed, step(3, critic__kl=0.001)]))
    assert found["steps"] == 3
    assert found["restarts"] == 1
    assert found["reference_kl"]["max"] == 0.001
    assert scores(found) == [(1, "openai/gsm8k", 0.1), (2, "openai/gsm8k", 0.2)]


@pytest.mark.quick
def test_a_file_that_is_no_log_is_refused(audit):
    with pytest.raises(InputError, match="no step"):
        audit("step: 1\nhello\n")


@functools.cache
def printed_config(study, settings):
    return said(pprint.pformat(planned(study, "kl_ppo", settings).runs[0].verl.tree))


def timed_log(version, seconds, study="paper", settings="", gpu="NVIDIA A100-SXM4-80GB", memory=40):
    """Every other step is 1% slower, and the last one includes a long validation."""
    sizes = {"prompt_length__mean": 100, "response_length__mean": 200, "perf__max_memory_allocated_gb": memory}
    steps = [step(number, timing_s__step=seconds * (1.01 if number % 2 else 1), **sizes) for number in range(1, 9)]
    steps.append(step(9, timing_s__step=seconds + 500, timing_s__testing=500, **sizes))
    header = f"Name: verl\nVersion: {version}\nGPU 0: {gpu} (UUID: GPU-1)\n"
    return header + printed_config(study, settings) + "".join(steps)


@pytest.mark.parametrize(("study", "is_about_it"), [("paper", True), ("origin", True), ("mini", False)])
def test_the_log_of_a_claims_study_is_about_the_post(audit, study, is_about_it):
    assert audit(timed_log("0.9.1", 50, study))["about_the_post"] == is_about_it


@pytest.mark.parametrize(("seconds", "verdict"), [(70, "reproduced"), (50, "not reproduced"), (60, "inconclusive")])
def test_speed_is_judged_by_the_ratio_to_the_baseline(audit, seconds, verdict):
    found = audit(timed_log("0.9.1", 50), timed_log("0.2.0.post2", seconds, memory=50))["baseline"]
    assert found["tokens_per_second_ratio"] == pytest.approx(seconds / 50)
    assert found["peak_memory_ratio"] == pytest.approx(0.8)
    assert {claim["id"]: claim["verdict"] for claim in found["claims"]} == {"speed": verdict, "memory": "not tested"}


@pytest.mark.parametrize(
    ("ours", "baseline", "reason"),
    [
        ({}, {"version": "0.3.0"}, "0.3.0"),
        ({}, {"version": ""}, "its version"),
        ({}, {"settings": "batch_size=512"}, "data.train_batch_size"),
        ({}, {"gpu": "NVIDIA H100"}, "kind of GPU"),
        ({"study": "origin"}, {"study": "origin"}, "Qwen2.5-7B"),
    ],
)
def test_only_the_same_workload_under_verl_0_2_judges_speed(audit, ours, baseline, reason):
    baseline = {"version": "0.2", "seconds": 70} | baseline
    found = audit(timed_log("0.9.1", 50, **ours), timed_log(**baseline))["baseline"]
    assert found["claims"][0]["verdict"] == "not tested"
    assert reason in found["claims"][0]["reason"]
    assert found["tokens_per_second_ratio"]


def test_the_command_reads_and_plots_a_public_log(workspace):
    if not os.environ.get("KLREPRO_TEST_VERL_LOG"):
        pytest.skip("set KLREPRO_TEST_VERL_LOG to the Qwen2-7B GPG log of github.com/diqiuzhuanzhuan/verldata")
    log = Path(os.environ["KLREPRO_TEST_VERL_LOG"]).resolve()
    found = json.loads(workspace.klrepro("audit", log, "--json").stdout)
    gsm8k = {
        entry["step"]: round(entry["score"], 3) for entry in found["validation"] if entry["source"] == "openai/gsm8k"
    }
    assert found["steps"] == 210
    assert max(gsm8k) == 210
    assert gsm8k[0] == 0.221
    assert gsm8k[210] == 0.879
    assert found["reference_kl"] is None
    assert "KL to the reference: not logged" in workspace.klrepro("audit", log, "--out", "plots").stdout
    for name in ("accuracy", "reward", "length", "entropy", "kl"):
        assert (workspace.folder / f"plots/{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.quick
def test_the_few_prompts_that_occur_twice_are_not_taken_for_the_score(tmp_path):
    line = "step:{} - actor/ppo_kl:0.0 - val-aux/sums/reward/mean@1:{} - val-core/sums/reward/mean@2:1.0\n"
    (tmp_path / "log").write_text(line.format(1, 0.314) + line.format(5, 0.552))
    log = read_logs(tmp_path / "log")[-1]
    assert log.scores == {(1, "sums"): 0.314, (5, "sums"): 0.552}
    assert log.has_repeated_prompts


def test_an_audit_without_plots_loads_neither_matplotlib_nor_hydra(workspace):
    (workspace.folder / "log").write_text(step(1, actor__ppo_kl=0.0))
    command = [sys.executable, "-X", "importtime", "-m", "klrepro", "audit", "log", "--json"]
    imports = subprocess.run(command, cwd=workspace.folder, capture_output=True, text=True, check=True).stderr
    assert not re.findall(r" (matplotlib|hydra)$", imports, re.MULTILINE)
