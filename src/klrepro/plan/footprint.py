"""What a run takes of GPU memory, host memory and disk. It is arithmetic for FSDP, and has not been measured."""

from dataclasses import dataclass
from functools import cached_property

from klrepro.models.shape import Shape
from klrepro.plan.verl_config.translate import ACTOR, HELPER_COUNTS, ROLLOUT, Settings, engines, longest_sequence
from klrepro.recipe.load import flatten
from klrepro.recipe.schema import Recipe
from klrepro.util.errors import InputError

# Bytes for each parameter.
_HALF, _WEIGHTS, _GRADIENTS, _MOMENTS = 2, 4, 4, 8
_FUSED_BYTES = 512 * 5 * 4  # for each word: a fused kernel holds about five float32 copies of 512 tokens' logits
_CONTEXTS_GB = 2  # CUDA's and NCCL's own, for the trainer and for vLLM
_CHECKPOINTS_AT_ONCE = 2  # the rollback target, and the one that is being written
_FIXED_HELPERS = 4  # the driver, the trainer, the queue's controller and the load balancer
# Of host memory. The first two were measured on the CPU; a replica has a server and an engine. The last is assumed.
_HELPER_GB, _VLLM_PROCESS_GB, _CUDA_PROCESS_GB = 0.6, 1.4, 3.0

Terms = dict[str, float]


def as_sum(terms: Terms) -> str:
    return " + ".join(f"{gb:.1f} {name}" for name, gb in terms.items()) + f" = {sum(terms.values()):.1f} GB"


def _pinned_gb(matrices: list[int], ranks: int) -> float:
    """One float32 copy. torch rounds each pinned block, here a rank's shard of a matrix, up to a power of two."""
    return ranks * sum(2 ** (-(-_WEIGHTS * size // ranks) - 1).bit_length() for size in matrices) / 1e9


@dataclass(frozen=True)
class Footprint:
    """All in GB. The critic is taken to be the actor's size."""

    recipe: Recipe
    verl: Settings
    shape: Shape

    @property
    def generating(self) -> Terms:
        """On each of the actor's GPUs; likewise `updating`."""
        return {"for vLLM": self._vllm_share, "kept by the trainer": self._resident, "overhead": _CONTEXTS_GB}

    def updating(self, sequences: int | None = None) -> Terms:
        """For a pass of sequences that are all as long as they may be; by default, for the largest pass."""
        actor, shape = engines(self.recipe)[0], self.shape
        loaded = self._gb(_WEIGHTS + _GRADIENTS + _MOMENTS - self._kept_bytes(actor)) / self.recipe.actor_ranks
        tokens = sequences * self._longest if sequences else self._pass_tokens
        is_fused = self._settings["actor_rollout_ref.model.use_fused_kernels"]
        # One checkpointed activation a layer, the logits and their gradient.
        logits = _FUSED_BYTES if is_fused else tokens * 2 * _HALF
        passing = (tokens * _HALF * shape.layers * shape.hidden + logits * shape.vocabulary) / 1e9
        held = self._resident + loaded
        return {"of weights, gradients and moments": held, "for a pass": passing, "overhead": _CONTEXTS_GB}

    @property
    def gpu_peak(self) -> float:
        return max(sum(terms.values()) for terms in (self.generating, self.updating()))

    @property
    def host(self) -> float:
        """On each node; likewise `host_terms`."""
        return sum(self.host_terms.values())

    @property
    def host_terms(self) -> Terms:
        recipe, nodes = self.recipe, self.recipe.hardware.nodes
        if recipe.hardware.device == "cuda":
            offloaded = {"pinned for what is offloaded": self._offloaded, "pinned for the reference": self._reference}
            return {name: gb / nodes for name, gb in (offloaded | {"for processes": self._processes}).items()}
        trained = self._gb(self._models * (_WEIGHTS + _GRADIENTS + _MOMENTS) + _WEIGHTS)
        a_rollout = self._vllm_share if recipe.rollout_engine == "vllm" else self._gb(_WEIGHTS)
        return {"for the models": trained / nodes, "for rollouts": a_rollout * recipe.actor_ranks / nodes}

    @property
    def checkpoint(self) -> float:
        return self._models * self._gb(_WEIGHTS + _MOMENTS)

    @property
    def checkpoints(self) -> float:
        return _CHECKPOINTS_AT_ONCE * self.checkpoint

    @property
    def export(self) -> float:
        return self._gb(_WEIGHTS if self.recipe.dtype == "float32" else _HALF)

    def check_gpu_memory(self) -> None:
        """Refuses only what fails whatever the answers' lengths. OOM recovery sees to the rest."""
        card, parallel = self.recipe.hardware.gpu_memory_gb, self._settings[f"{ROLLOUT}.tensor_model_parallel_size"]
        where = f"a GPU of hardware.gpu_memory_gb={card:g}, with hardware.ranks={self.recipe.hardware.ranks}"
        if sum((terms := self.updating(1)).values()) > card:
            raise InputError(
                f"An update does not fit {where}, even one sequence at a time: {as_sum(terms)}. Raise one of the two."
            )
        if sum(self.generating.values()) > card:
            raise InputError(f"Generation does not fit {where}: {as_sum(self.generating)}. Lower rollout.memory_share.")
        cache = 2 * _HALF * self.shape.layers * self.shape.hidden * self.shape.kv_heads / self.shape.heads
        terms = {"of weights": self.export / parallel, "for one sequence": cache * self._longest / parallel / 1e9}
        if sum(terms.values()) > self._vllm_share:
            raise InputError(
                f"vLLM gets {self._vllm_share:.1f} GB of {where}, and needs {as_sum(terms)}. "
                "Raise rollout.memory_share or rollout.tensor_parallel."
            )

    @cached_property
    def _settings(self) -> Settings:
        return dict(flatten(self.verl))

    @property
    def _longest(self) -> int:
        return longest_sequence(self._settings)

    @property
    def _pass_tokens(self) -> int:
        if self._settings[f"{ACTOR}.use_dynamic_bsz"]:
            return self._settings[f"{ACTOR}.ppo_max_token_len_per_gpu"]
        return (self._settings[f"{ACTOR}.ppo_micro_batch_size_per_gpu"] or 1) * self._longest

    @property
    def _vllm_share(self) -> float:
        return self._settings[f"{ROLLOUT}.gpu_memory_utilization"] * self.recipe.device_memory_gb

    @property
    def _trained(self) -> list[str]:
        actor, _, critic = engines(self.recipe)
        return [actor, critic] if self._settings["critic.enable"] else [actor]

    @property
    def _models(self) -> int:
        return len(self._trained)

    @property
    def _resident(self) -> float:
        beside_the_actor = self._trained[:1] if self.recipe.critic_ranks else self._trained
        return self._gb(sum(map(self._kept_bytes, beside_the_actor))) / self.recipe.actor_ranks

    @property
    def _offloaded(self) -> float:
        actor, *critic = self._trained
        copies = {engine: (_WEIGHTS + _MOMENTS - self._kept_bytes(engine)) / _WEIGHTS for engine in self._trained}
        body = self.shape.matrices if self.shape.tied else self.shape.matrices[:-1]  # a critic has no output layer
        a_critic = _pinned_gb(body, self.recipe.critic_ranks or self.recipe.actor_ranks)
        return copies[actor] * self._reference + sum(copies[engine] * a_critic for engine in critic)

    @property
    def _reference(self) -> float:
        """verl keeps it in float32 too."""
        return _pinned_gb(self.shape.matrices, self.recipe.actor_ranks)

    @property
    def _processes(self) -> float:
        helpers = _FIXED_HELPERS + sum(self._settings[key] for key in HELPER_COUNTS)
        replicas = self.recipe.actor_ranks // self._settings[f"{ROLLOUT}.tensor_model_parallel_size"]
        with_cuda = self.recipe.hardware.ranks + self.recipe.actor_ranks  # the trainer's ranks, and vLLM's
        return helpers * _HELPER_GB + 2 * replicas * _VLLM_PROCESS_GB + with_cuda * _CUDA_PROCESS_GB

    def _kept_bytes(self, engine: str) -> int:
        """What stays on the GPUs between a model's turns."""
        sizes = {"param": _WEIGHTS, "optimizer": _MOMENTS}
        return sum(size for what, size in sizes.items() if not self._settings[f"{engine}.{what}_offload"])

    def _gb(self, bytes_a_parameter: float) -> float:
        return self.shape.parameters * bytes_a_parameter / 1e9


def generation_gb(recipe: Recipe, shape: Shape) -> float:
    """The least for an evaluation alone: the weights, and a quarter more for activations and the KV cache."""
    return 1.25 * shape.parameters * {"bfloat16": 2, "float32": 4}[recipe.dtype] / 1e9
