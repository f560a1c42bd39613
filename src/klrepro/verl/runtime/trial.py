"""Calls users' advantages and losses on a small batch: `python -m klrepro.verl.runtime.trial FOLDER...`.

Each FOLDER is laid out by `try_algorithms`, and gets the outcome as a file. verl is imported only for plug-ins.
"""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from klrepro.util.errors import InputError, brief, unknown_name
from klrepro.util.files import write_atomically
from klrepro.verl.algorithm_trial import OUTCOME_FILE, TRIAL_FILE, Trial, TrialOutcome
from klrepro.verl.own_algorithm import OwnAlgorithm
from klrepro.verl.runtime.own_calls import AlgorithmError, CheckedFunction, advantages_of, losses_of

_PROMPTS = 6
_TOKENS = 7  # no number of answers, so that a function which mixes the two up cannot pass


@dataclass(frozen=True)
class _SmallBatch:
    prompts: list[str]
    mask: Tensor
    token_rewards: Tensor
    values: Tensor | None
    old_log_prob: Tensor

    @classmethod
    def of(cls, trial: Trial) -> "_SmallBatch":
        """As in a real batch, a prompt's answers lie apart, and some prompts have only right or only wrong ones."""
        torch.manual_seed(0)
        answers = torch.arange(_PROMPTS * trial.samples)
        prompts = answers % _PROMPTS
        is_right = (prompts == 1) | ((prompts > 1) & ((answers // _PROMPTS + prompts) % 2 == 0))
        lengths = _TOKENS - 3 * answers % _TOKENS
        mask = torch.arange(_TOKENS) < lengths[:, None]
        token_rewards = torch.zeros(mask.shape)
        token_rewards[answers, lengths - 1] = is_right.float()
        values = torch.rand(mask.shape) * mask if trial.has_critic else None
        old_log_prob = -3 * torch.rand(mask.shape) * mask
        return cls([f"prompt-{number}" for number in prompts.tolist()], mask, token_rewards, values, old_log_prob)

    @property
    def plain_advantages(self) -> Tensor:
        signs = torch.arange(len(self.mask)) % 3 - 1.0
        return signs[:, None] * self.mask


def perform(folder: Path) -> list[str]:
    """Returns the parameters that the functions name."""
    trial = Trial.model_validate_json((folder / TRIAL_FILE).read_bytes())
    algorithm = OwnAlgorithm.read(folder)
    batch = _SmallBatch.of(trial)
    advantages = batch.plain_advantages
    named = []
    if "advantage" in algorithm.functions:
        function, parameters = algorithm.load("advantage")
        named += parameters
        own = advantages_of(function, batch.token_rewards, batch.mask, batch.prompts, batch.values)
        if own.any():  # with none but zeros, a sound loss would have no gradient
            advantages = own
    if "loss" in algorithm.functions:
        loss, parameters = algorithm.load("loss")
        named += parameters

        def total(log_prob: Tensor) -> Tensor:
            losses, _ = losses_of(loss, log_prob, batch.old_log_prob, advantages, batch.mask)
            return losses.sum()

        _check_gradient(loss, total, batch)
    if trial.config is not None:
        _try_plug_ins(trial, batch)
    return named


def _check_gradient(function: CheckedFunction, total: Callable[[Tensor], Tensor], batch: _SmallBatch) -> None:
    """Tries the old policy itself, as in a step's first update, and one that has moved."""
    has_a_gradient = False
    for spread in (0.0, 0.1):
        log_prob = (batch.old_log_prob + spread * torch.randn(batch.mask.shape)).clamp(max=0).requires_grad_()
        loss = total(log_prob)
        try:
            (gradient,) = torch.autograd.grad(loss, log_prob, materialize_grads=True)
        except RuntimeError as error:
            function.fail(f"has no gradient that torch can compute ({brief(error)}).")
        if not gradient[batch.mask].isfinite().all():
            function.fail("has NaN or an infinity in its gradient.")
        has_a_gradient = has_a_gradient or bool(gradient.any())
    if not has_a_gradient:
        function.fail("has a gradient of 0 for every token, so nothing would be learnt.")


def _try_plug_ins(trial: Trial, batch: _SmallBatch) -> None:
    from omegaconf import OmegaConf

    for module in ("verl", *trial.modules):  # verl itself imports those of the environment
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            which = "A plug-in of verl" if module == "verl" else f"The external_lib {module}"
            raise InputError(f"{which} cannot be imported ({brief(error)}).") from error
    from verl.trainer.ppo.core_algos import ADV_ESTIMATOR_REGISTRY, POLICY_LOSS_REGISTRY

    config = OmegaConf.create(trial.config)
    if trial.estimator is not None and _is_a_plug_ins("estimator", trial.estimator, ADV_ESTIMATOR_REGISTRY):
        _try_estimator(trial.estimator, config, batch)
    if trial.loss is not None and _is_a_plug_ins("loss", trial.loss, POLICY_LOSS_REGISTRY):
        _try_policy_loss(trial.loss, POLICY_LOSS_REGISTRY[trial.loss], config, batch)
    if trial.reward_manager is not None:
        from verl.experimental.reward_loop.reward_manager.registry import REWARD_MANAGER

        _is_a_plug_ins("reward manager", trial.reward_manager, REWARD_MANAGER)


def _is_a_plug_ins(kind: str, name: str, registry: dict[str, Any]) -> bool:
    """Tells a plug-in's entry from one of verl's, and refuses a name that has none."""
    if name not in registry:
        raise InputError(f"{unknown_name(kind, name, registry)} Neither verl nor a plug-in registers that name.")
    return not getattr(registry[name], "__module__", "").startswith("verl.")


def _try_estimator(name: str, config: Any, batch: _SmallBatch) -> None:
    import numpy as np
    from verl import DataProto
    from verl.trainer.ppo.ray_trainer import compute_advantage

    data = DataProto.from_dict(
        {"token_level_rewards": batch.token_rewards.clone(), "response_mask": batch.mask.long()},
        {"uid": np.array(batch.prompts, dtype=object)},
    )
    function = CheckedFunction(
        f"The estimator {name}", lambda _: compute_advantage(data, name, config=config.algorithm)
    )
    function()
    for column in ("advantages", "returns"):
        result = data.batch[column]
        if result.shape != batch.mask.shape:
            function.fail(f"returned {column} of the shape {tuple(result.shape)}, and not {tuple(batch.mask.shape)}.")
        if not result[batch.mask].isfinite().all():
            function.fail(f"returned NaN or an infinity among its {column}.")


def _try_policy_loss(name: str, policy_loss: Callable[..., Any], config: Any, batch: _SmallBatch) -> None:
    from verl.utils.config import omega_conf_to_dataclass

    actor = omega_conf_to_dataclass(config.actor_rollout_ref.actor)
    actor.global_batch_info.update(
        dp_size=1,
        batch_num_tokens=int(batch.mask.sum()),
        global_batch_size=len(batch.mask),
        loss_scale_factor=actor.loss_scale_factor,
    )
    function = CheckedFunction(f"The loss {name}", lambda arguments: policy_loss(**arguments))

    def total(log_prob: Tensor) -> Tensor:
        returned = function(
            old_log_prob=batch.old_log_prob.clone(),
            log_prob=log_prob.clone(),
            advantages=batch.plain_advantages,
            response_mask=batch.mask.clone(),
            loss_agg_mode=actor.loss_agg_mode,
            config=actor,
            rollout_is_weights=None,
        )
        match returned:
            case (Tensor() as loss, dict()):
                if loss.numel() != 1:
                    function.fail(f"returned the shape {tuple(loss.shape)}, and verl takes a single number.")
                if not loss.isfinite():
                    function.fail("returned NaN or an infinity.")
                return loss
        function.fail("should return a tensor and a dict of metrics.")

    _check_gradient(function, total, batch)


def main() -> None:
    for folder in map(Path, sys.argv[1:]):
        try:
            outcome = TrialOutcome(parameters=perform(folder))
        except (InputError, AlgorithmError) as error:
            outcome = TrialOutcome(fault=str(error))
        write_atomically(folder / OUTCOME_FILE, outcome.model_dump_json())
        if outcome.fault:
            return
        _forget_modules_in(folder)


def _forget_modules_in(folder: Path) -> None:
    """Another arm may import another file under the same name."""
    sys.path[:] = [entry for entry in sys.path if not Path(entry).is_relative_to(folder)]
    for name, module in list(sys.modules.items()):
        attributes = getattr(module, "__dict__", {})
        if str(folder) + "/" in f"{attributes.get('__file__')} {attributes.get('__path__')}":
            del sys.modules[name]


if __name__ == "__main__":
    main()
