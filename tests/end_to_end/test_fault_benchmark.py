import subprocess
import sys

import pytest

from workspace import ROOT, Workspace


@pytest.mark.slow
@pytest.mark.extended
def test_a_study_that_is_killed_at_random_moments_ends_as_an_undisturbed_one(tmp_path, prepared):
    environment = Workspace(tmp_path).environment
    del environment["VERL_USE_EXTERNAL_MODULES"]  # of the probes, only the guard of the network is wanted
    command = [sys.executable, "-m", "benchmarks.faults", "3", prepared]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("met ") == 3, done.stdout + done.stderr
