"""Pieces of a console log, as verl prints them under Ray."""

import pprint

from verl.utils.logger.aggregate_logger import concat_dict_to_str

PREFIX = "\x1b[36m(TaskRunner pid=7, ip=10.0.0.1)\x1b[0m "
ACCURACY = "val-core/openai/gsm8k/acc/mean@1"


def said(text):
    return "".join(PREFIX + line + "\n" for line in text.splitlines())


def step(number, **metrics):
    return said(concat_dict_to_str({name.replace("__", "/"): value for name, value in metrics.items()}, number))


def config(model="Qwen/Qwen2.5-7B", seed=None, actor=None, **algorithm):
    kl = {"kl_penalty": "kl", "kl_ctrl": {"kl_coef": 0.001, "type": "fixed"}}
    values = {
        "actor_rollout_ref": {"model": {"path": model}, "actor": actor or {}},
        "algorithm": {"adv_estimator": "gae"} | kl | algorithm,
        "data": {"train_files": "/data/gsm8k/train.parquet", "seed": seed},
        "trainer": {"nnodes": 1, "total_epochs": 20},
    }
    return said(pprint.pformat(values))
