import os
from pathlib import Path

import psutil
import pytest
from hypothesis import settings

from workspace import Workspace

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def gsm8k_folder():
    if not os.environ.get("KLREPRO_TEST_GSM8K"):
        pytest.skip("set KLREPRO_TEST_GSM8K to the data folder of github.com/openai/grade-school-math")
    return Path(os.environ["KLREPRO_TEST_GSM8K"]).resolve()


@pytest.fixture
def only_loopback():
    """srun listens on every interface, and a Ray that takes more nodes looks for an outside address."""
    if [name for name, interface in psutil.net_if_stats().items() if interface.isup] != ["lo"]:
        pytest.fail("run this through tests/on-loopback")


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture(scope="session")
def tokenizer():
    from klrepro.data.mini_model import build_tokenizer

    return build_tokenizer()


@pytest.fixture(scope="session")
def untrained_model(tokenizer):
    import torch

    from klrepro.data.mini_model import build_model

    torch.manual_seed(0)
    return build_model(tokenizer).eval()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, tokenizer, untrained_model):
    folder = tmp_path_factory.mktemp("a [model] with spaces")
    untrained_model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
