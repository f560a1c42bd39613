"""Registers our decoder with verl, which imports this in every process if VERL_USE_EXTERNAL_MODULES names it."""

from typing import Any

from verl.workers.rollout.replica import RolloutReplicaRegistry

from klrepro.generation.backends import DECODER_ROLLOUT
from klrepro.train.runtime.verl_private import register_rollout


def _replica_class() -> Any:
    from klrepro.decoder.rollout import DecoderReplica

    return DecoderReplica


RolloutReplicaRegistry.register(DECODER_ROLLOUT, _replica_class)
register_rollout(DECODER_ROLLOUT, "klrepro.decoder.rollout.WeightSender")
