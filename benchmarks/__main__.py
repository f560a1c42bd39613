import argparse
import contextlib
import tempfile
from pathlib import Path

from benchmarks import checking, faults, grading, real_rollouts, rollout, steps, whole_study
from klrepro.machine.hardware import detect_machine, processor_name
from klrepro.models.prepare import quiet_hub
from klrepro.tasks.gsm8k import find_file
from klrepro.util.errors import InputError, unknown_name
from klrepro.util.terminal import errors_as_messages

BENCHMARKS = {
    "commands": checking.commands,
    "lenient": checking.lenient,
    "sandbox": grading.sandbox,
    "verify": checking.verify,
    "scaling": checking.verify_ten_times_as_much,
    "rollout": rollout.against_generate,
    "vllm": rollout.against_vllm,
    "overhead": steps.against_bare_verl,
    "grpo": steps.against_trl,
    "smol_rollouts": real_rollouts.against_earlier_and_llama_cpp,
    "smol_step": steps.lora_against_trl,
    "reproduce": whole_study.reproduce,
    "faults": faults.recovery,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Run it on an otherwise idle machine.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Of {', '.join(BENCHMARKS)}. By default all.")
    parser.add_argument("--gsm8k", type=Path, required=True, metavar="DIR", help="grade-school-math's data folder.")
    options = parser.parse_args()
    gsm8k = options.gsm8k.resolve()
    for name in set(options.names) - set(BENCHMARKS):
        raise InputError(unknown_name("benchmark", name, BENCHMARKS))
    find_file(gsm8k, "test")
    quiet_hub(progress_bars=False)
    print(f"{processor_name()}: {detect_machine().describe()}", flush=True)
    all_met = True
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in options.names or BENCHMARKS:
            for figure in BENCHMARKS[name](gsm8k):
                print(figure, flush=True)
                all_met &= figure.is_met
    raise SystemExit(0 if all_met else 1)


if __name__ == "__main__":
    with errors_as_messages():
        main()
