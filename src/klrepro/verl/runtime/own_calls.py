"""Calls a user's advantage and loss for verl, and checks what they return.

An exported script gets this file as it is, so it imports nothing of klrepro.
"""

import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

ADVANTAGE_ARGUMENTS = ("rewards", "groups", "lengths", "token_rewards", "values", "mask")
LOSS_ARGUMENTS = ("log_prob", "old_log_prob", "advantages", "mask")

_TRAINERS_MODULE = "verl.trainer.ppo.v1.utils"


class AlgorithmError(Exception):
    """A user's advantage or loss failed, or returned what cannot be trained on."""


@dataclass
class CheckedFunction:
    title: str
    """How a message names it, as in 'The loss rank.py:loss'."""
    call: Callable[[Mapping[str, Any]], Any]
    """It is given all arguments by name, and passes on those that the function takes."""
    on_failure: Callable[[str], None] = lambda message: None
    metric_names: list[str] | None = field(default=None, init=False)

    def __call__(self, **offered: Any) -> Any:
        try:
            return self.call(offered)
        except torch.OutOfMemoryError:  # a smaller pass may cure that
            raise
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if f" {frame.filename.rpartition('/')[2]}:" in self.title]
            place = f" in line {lines[-1]}" if lines else ""
            reason = str(error).strip().partition("\n")[0]
            self.fail(f"failed{place} ({type(error).__name__}: {reason}).")

    def fail(self, what: str) -> NoReturn:
        message = f"{self.title} {what}"
        self.on_failure(message)
        raise AlgorithmError(message)


def advantages_of(
    function: CheckedFunction, token_rewards: Tensor, mask: Tensor, prompts: Sequence[Any], values: Tensor | None
) -> Tensor:
    """Returns an advantage for each token, which is 0 outside the mask. `prompts` has an id for each answer."""
    advantages = torch.zeros_like(token_rewards, dtype=torch.float32)
    is_an_answer = mask.bool().any(1)  # verl pads a batch with rows that have no token
    if not is_an_answer.any():
        return advantages
    mask = mask.bool()[is_an_answer]
    token_rewards = token_rewards[is_an_answer].float()
    numbers: dict[Any, int] = {}
    real_prompts = [prompt for prompt, is_real in zip(prompts, is_an_answer.tolist(), strict=True) if is_real]
    groups = [numbers.setdefault(prompt, len(numbers)) for prompt in real_prompts]
    offered = {
        "rewards": token_rewards.sum(1),
        "groups": torch.tensor(groups, device=mask.device),
        "lengths": mask.sum(1).float(),
        "token_rewards": token_rewards,
        "mask": mask.clone(),
    }
    if values is not None:
        offered["values"] = torch.where(mask, values[is_an_answer].float(), 0)
    is_sound = _are_finite(*offered.values())

    with torch.no_grad():
        returned = function(**offered)
    try:
        result = torch.as_tensor(returned, dtype=torch.float32, device=mask.device)
    except (TypeError, ValueError, RuntimeError):
        function.fail(f"returned {_kind_of(returned)}, and should return a tensor.")
    answers, tokens = mask.shape
    if result.shape not in [(answers,), (answers, tokens)]:
        function.fail(
            f"returned the shape {tuple(result.shape)}. For {answers} answers of up to {tokens} tokens it should be "
            f"({answers},), one value an answer, or ({answers}, {tokens}), one a token."
        )
    result = torch.where(mask, result.reshape(answers, -1), 0)
    if is_sound and not _are_finite(result):
        function.fail(f"returned {_not_finite(result)}. Does it divide by the spread of a group of equal rewards?")
    advantages[is_an_answer] = result
    return advantages


def losses_of(
    function: CheckedFunction, log_prob: Tensor, old_log_prob: Tensor, advantages: Tensor, mask: Tensor
) -> tuple[Tensor, dict[str, float]]:
    """Returns a loss for each token, which is 0 outside the mask, and the function's metrics."""
    mask = mask.bool()
    # Whatever the function makes of the padding, this also keeps it from the gradient.
    log_prob, old_log_prob, advantages = (torch.where(mask, each, 0) for each in (log_prob, old_log_prob, advantages))
    # Weights that have diverged are a matter for the guard, and no fault of the function.
    is_sound = _are_finite(log_prob, old_log_prob, advantages)

    def check_gradient(gradient: Tensor) -> None:
        on_tokens = gradient[mask]
        if not _are_finite(on_tokens):
            function.fail(f"has {_not_finite(on_tokens)} in its gradient, as a square root or a logarithm has at 0.")

    if is_sound and log_prob.requires_grad:
        log_prob.register_hook(check_gradient)
    returned = function(log_prob=log_prob, old_log_prob=old_log_prob, advantages=advantages, mask=mask.clone())
    losses, metrics = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, {})
    if not isinstance(losses, Tensor) or not isinstance(metrics, Mapping):
        function.fail(f"returned {_kind_of(returned)}, and should return a tensor, or that and a dict of metrics.")
    if losses.shape != mask.shape:
        function.fail(
            f"returned the shape {tuple(losses.shape)}. It should be {tuple(mask.shape)}, one value a token as in "
            "log_prob, since verl does the averaging."
        )
    if log_prob.requires_grad and not losses.requires_grad:
        function.fail("has no gradient: what it returns does not depend on log_prob, or is detached.")
    losses = torch.where(mask, losses, 0)
    if is_sound and not _are_finite(losses):
        function.fail(f"returned {_not_finite(losses)}.")
    return losses, _as_numbers(function, metrics, mask)


def register_advantage(name: str, function: CheckedFunction) -> None:
    """Enters the function in verl's estimators. A critic goes on learning GAE's returns, whatever the advantage."""
    from verl.trainer.ppo import core_algos

    @core_algos.register_adv_est(name)
    def estimate(
        token_level_rewards: Tensor, response_mask: Tensor, index: Any, config: Any, values: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        advantages = advantages_of(function, token_level_rewards, response_mask, index, values)
        if values is None:
            return advantages, advantages
        _, returns = core_algos.compute_gae_advantage_return(
            token_level_rewards, values, response_mask, config.gamma, config.lam
        )
        return advantages, returns

    trainers_module: Any = sys.modules.get(_TRAINERS_MODULE)
    if trainers_module is None:  # this is a worker, which computes no advantage
        return
    as_verl_does = trainers_module.compute_advantage

    def compute_advantage(data: Any, adv_estimator: str, config: Any, **others: Any) -> Any:
        """verl gives the critic's values to no estimator but GAE."""
        batch = data.batch
        if adv_estimator != name or "values" not in batch:
            return as_verl_does(data, adv_estimator=adv_estimator, config=config, **others)
        batch["advantages"], batch["returns"] = estimate(
            batch["token_level_rewards"], batch["response_mask"], data.non_tensor_batch["uid"], config, batch["values"]
        )
        return data

    trainers_module.compute_advantage = compute_advantage


def register_loss(name: str, function: CheckedFunction, key_of_metric: Callable[[str], str]) -> None:
    """Enters the function in verl's policy losses. verl adds the KL term and the entropy bonus, as to any other."""
    from verl.trainer.ppo import core_algos

    @core_algos.register_policy_loss(name)
    def policy_loss(
        old_log_prob: Tensor,
        log_prob: Tensor,
        advantages: Tensor,
        response_mask: Tensor,
        loss_agg_mode: str,
        config: Any,
        rollout_is_weights: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, float]]:
        losses, metrics = losses_of(function, log_prob, old_log_prob, advantages, response_mask)
        if rollout_is_weights is not None:
            losses = losses * rollout_is_weights
        loss = core_algos.agg_loss(losses, response_mask, loss_agg_mode, **config.global_batch_info)
        return loss, {key_of_metric(metric): value for metric, value in metrics.items()}


def _as_numbers(function: CheckedFunction, metrics: Mapping[Any, Any], mask: Tensor) -> dict[str, float]:
    """A metric with a value for each token gives its mean over the mask."""
    numbers = {}
    for name, value in metrics.items():
        if isinstance(value, Tensor):
            value = value.detach().float()
            if value.shape == mask.shape:
                value = value[mask].mean()
        try:
            numbers[str(name)] = float(value)
        except (TypeError, ValueError, RuntimeError):
            function.fail(f"gave {_kind_of(value)} for the metric '{name}'. Give a number, or one value a token.")
    if function.metric_names is None:
        function.metric_names = sorted(numbers)
    if sorted(numbers) != function.metric_names:  # verl could not join the ranks' metrics
        function.fail(f"returned the metrics {function.metric_names}, and then {sorted(numbers)}. Keep to one set.")
    return numbers


def _are_finite(*tensors: Tensor) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)


def _not_finite(tensor: Tensor) -> str:
    return "NaN" if tensor.isnan().any() else "an infinity"


def _kind_of(value: object) -> str:
    if isinstance(value, Tensor):
        return f"the shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"
