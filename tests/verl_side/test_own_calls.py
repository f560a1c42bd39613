"""A user's advantage and loss, as verl calls them."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from verl import DataProto
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.v1 import utils
from verl.utils.metric import reduce_metrics

from klrepro.verl.metrics import disguised, undisguise
from klrepro.verl.runtime.journal import find_skipped_update
from klrepro.verl.runtime.own_calls import (
    AlgorithmError,
    CheckedFunction,
    advantages_of,
    losses_of,
    register_advantage,
    register_loss,
)

MASK = torch.tensor([[1, 1, 1], [1, 0, 0], [1, 1, 0], [1, 1, 1]])
TOKEN_REWARDS = torch.tensor([[-0.1, 0, 1], [0, 0, 0], [0, 0.5, 0], [0, 0, 1]])
PROMPTS = ["b", "a", "b", "a"]
OLD = torch.tensor([[-1.0, -2, -0.5], [-0.2, 0, 0], [-1, -3, 0], [-0.1, -0.4, -2]])
ADVANTAGES = torch.tensor([[1.0], [-1], [0.5], [0]]) * MASK


def checked(function):
    return CheckedFunction("The function mine.py:f", lambda offered: function(**offered))


@pytest.fixture(autouse=True)
def own_registries(monkeypatch):
    monkeypatch.setattr(core_algos, "ADV_ESTIMATOR_REGISTRY", dict(core_algos.ADV_ESTIMATOR_REGISTRY))
    monkeypatch.setattr(core_algos, "POLICY_LOSS_REGISTRY", dict(core_algos.POLICY_LOSS_REGISTRY))
    monkeypatch.setattr(utils, "compute_advantage", utils.compute_advantage)


def as_the_trainer_does(estimator, **columns):
    tensors = {"token_level_rewards": TOKEN_REWARDS.clone(), "response_mask": MASK, **columns}
    data = DataProto.from_dict(tensors, {"uid": np.array(PROMPTS, dtype=object)})
    keys = [f"{prompt}_{row}_0" for row, prompt in enumerate(PROMPTS)]
    config = OmegaConf.create({"gamma": 0.9, "lam": 0.8})
    return utils.compute_advantage_for_multi_trajectories(data, keys, estimator, 0.9, 0.8, config=config).batch


def test_grpo_written_by_a_user_gives_verls_advantages():
    def grpo(rewards, groups, **_):
        of_groups = [rewards[groups == group] for group in groups]
        return [
            (reward - group.mean()) / (group.std() + 1e-6) for reward, group in zip(rewards, of_groups, strict=True)
        ]

    register_advantage("mine", checked(grpo))
    torch.testing.assert_close(as_the_trainer_does("mine")["advantages"], as_the_trainer_does("grpo")["advantages"])


def test_with_a_critic_the_function_gets_its_values_and_the_critic_gaes_returns():
    values = torch.arange(12.0).reshape(4, 3) / 10
    register_advantage("mine", checked(lambda values, **_: -values))
    batch = as_the_trainer_does("mine", values=values)
    torch.testing.assert_close(batch["advantages"], -values * MASK)
    torch.testing.assert_close(batch["returns"], as_the_trainer_does("gae", values=values)["returns"])


def test_rows_of_padding_are_kept_from_the_advantage():
    seen = {}
    function = checked(lambda **offered: seen.update(offered) or offered["lengths"])
    padding = torch.zeros(1, 3)
    advantages = advantages_of(
        function, torch.cat([padding, TOKEN_REWARDS]), torch.cat([padding, MASK]), ["pad", *PROMPTS], None
    )
    assert seen["rewards"].tolist() == pytest.approx([0.9, 0, 0.5, 1])
    assert seen["groups"].tolist() == [0, 1, 0, 1]
    assert advantages.tolist() == [[0, 0, 0], [3, 3, 3], [1, 0, 0], [2, 2, 0], [3, 3, 3]]


@pytest.mark.parametrize("mode", ["token-mean", "seq-mean-token-mean", "seq-mean-token-sum-norm"])
def test_ppos_clipping_written_by_a_user_gives_verls_loss_and_gradient(mode):
    def clipped(log_prob, old_log_prob, advantages, mask):
        ratio = (log_prob - old_log_prob).exp()
        return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)), {"ratio": ratio}

    register_loss("mine", checked(clipped), str.upper)
    config = SimpleNamespace(clip_ratio=0.2, clip_ratio_low=0.2, clip_ratio_high=0.2, get=lambda key, usual: usual)
    config.global_batch_info = {"dp_size": 2, "batch_num_tokens": 20, "global_batch_size": 8, "loss_scale_factor": 5}
    shift = torch.linspace(-0.4, 0.4, 12).reshape(4, 3)
    weights = torch.linspace(0.5, 2, 12).reshape(4, 3)

    def outcome(name):
        log_prob = (OLD + shift).requires_grad_()
        loss_of = core_algos.get_policy_loss_fn(name)
        loss, metrics = loss_of(OLD, log_prob, ADVANTAGES, MASK.bool(), mode, config, weights)
        return (loss, *torch.autograd.grad(loss, log_prob)), metrics

    ours, metrics = outcome("mine")
    torch.testing.assert_close(ours, outcome("vanilla")[0])
    assert metrics == {"RATIO": pytest.approx(shift.exp()[MASK.bool()].mean().item())}


def test_nan_outside_the_mask_reaches_neither_the_loss_nor_the_gradient():
    log_prob = OLD.clone().requires_grad_()
    losses, _ = losses_of(checked(lambda log_prob, mask, **_: log_prob / mask), log_prob, OLD, ADVANTAGES, MASK)
    losses.sum().backward()
    assert losses.tolist() == OLD.tolist()
    assert log_prob.grad.tolist() == MASK.tolist()


def test_weights_that_have_diverged_are_left_to_the_guard():
    log_prob = torch.full((4, 3), torch.nan, requires_grad=True)
    losses, _ = losses_of(checked(lambda log_prob, **_: log_prob**2), log_prob, OLD, ADVANTAGES, MASK)
    losses.sum().backward()
    assert losses.sum().isnan()


def test_metrics_that_come_and_go_are_refused_and_the_failure_is_noted():
    names = iter("ab")
    function = checked(lambda log_prob, **_: (log_prob, {next(names): 1}))
    noted = []
    function.on_failure = noted.append
    losses_of(function, OLD, OLD, ADVANTAGES, MASK)
    with pytest.raises(AlgorithmError, match=r"mine\.py:f") as raised:
        losses_of(function, OLD, OLD, ADVANTAGES, MASK)
    assert noted == [str(raised.value)]


def test_a_metric_is_averaged_whatever_its_name_and_is_not_the_guards():
    metrics = reduce_metrics({disguised("dominant"): [1, 3], disguised("my_loss"): [float("nan")]})
    undisguise(metrics)
    assert metrics["loss/dominant"] == 2
    assert find_skipped_update(metrics) is None
