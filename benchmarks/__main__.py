import argparse
import contextlib
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from benchmarks import checking, faults, grading, real_rollouts, rollout, steps, whole_study
from benchmarks.gpu_step.command import add_options, gpu_step
from benchmarks.measuring import Figure
from klrepro.machine.hardware import detect_machine, processor_name
from klrepro.models.prepare import quiet_hub
from klrepro.tasks.data_sets import find_gsm8k_file
from klrepro.util.errors import InputError, unknown_name
from klrepro.util.terminal import errors_as_messages

BENCHMARKS = {
    "commands": checking.commands,
    "lenient": checking.lenient,
    "sandbox": grading.sandbox,
    "maths": grading.maths,
    "verify": checking.verify,
    "scaling": checking.verify_ten_times_as_much,
    "rollout": rollout.against_generate,
    "vllm": rollout.against_vllm,
    "overhead": steps.against_bare_verl,
    "grpo": steps.against_trl,
    "smol_rollouts": real_rollouts.against_earlier_and_llama_cpp,
    "smol_step": steps.smol_against_trl,
    "skill_step": steps.skill_against_trl,
    "long_step": steps.long_answers_against_trl,
    "reproduce": whole_study.reproduce,
    "faults": faults.recovery,
}
GPU_STEP = "gpu_step"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Run it on an otherwise idle machine.")
    names = ", ".join([*BENCHMARKS, GPU_STEP])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Of {names}. By default all but the last.")
    parser.add_argument(
        "--gsm8k", type=Path, metavar="DIR", help=f"grade-school-math's data folder. Not for {GPU_STEP}."
    )
    add_options(parser)
    options = parser.parse_args()
    benchmarks = [_benchmark(name, options) for name in options.names or BENCHMARKS]
    quiet_hub(progress_bars=False)
    print(f"{processor_name()}: {detect_machine().describe()}", flush=True)
    all_met = True
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for benchmark in benchmarks:
            for figure in benchmark():
                print(figure, flush=True)
                all_met &= figure.is_met
    raise SystemExit(0 if all_met else 1)


def _benchmark(name: str, options: argparse.Namespace) -> Callable[[], Iterable[Figure]]:
    if name == GPU_STEP:
        return partial(gpu_step, options)
    if name not in BENCHMARKS:
        raise InputError(unknown_name("benchmark", name, [*BENCHMARKS, GPU_STEP]))
    if not options.gsm8k:
        raise InputError(f"The benchmark {name} needs --gsm8k DIR, the data folder of openai/grade-school-math.")
    find_gsm8k_file(options.gsm8k, "test")
    return partial(BENCHMARKS[name], options.gsm8k.resolve())


if __name__ == "__main__":
    with errors_as_messages():
        main()
