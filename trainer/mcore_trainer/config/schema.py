"""Every key that has an effect, with its type and default."""

from __future__ import annotations

import logging
import math
import os
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic import NonNegativeFloat as NonNegative
from pydantic import PositiveFloat as Positive
from pydantic import PositiveInt as Count

from ..errors import InputError
from .correction import Criterion, bounds, criteria
from .recording import WITHHELD as WITHHELD
from .recording import Path, escaped, with_interpolations, without_texts

logger = logging.getLogger(__name__)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _usable_path(text: str) -> str:
    if "\0" in text:
        raise ValueError("a path cannot hold a NUL character")
    if os.path.expanduser(text).startswith("~"):  # noqa: PTH111
        raise ValueError("the path starts with ~ and no known user's name; ~/ is your home folder")
    return text


Fraction = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], BeforeValidator(_listed)]
Place = Annotated[Name, AfterValidator(_usable_path)]
Places = Annotated[list[Place], BeforeValidator(_listed)]
KLKind = Annotated[str, Field(pattern=r"^(kl|k1|abs|mse|k2|low_var_kl|k3)\+?$")]
Backend = Literal["console", "tensorboard", "wandb", "file"]
Aggregation = Literal[
    "token-mean",
    "token-sum",
    "seq-mean-token-sum",
    "seq-mean-token-mean",
    "seq-mean-token-sum-norm",
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _none_is_null(cls, value: Any, info: ValidationInfo) -> Any:
        """Where a key may be null, people also write that as Python does."""
        kind = cls.model_fields[str(info.field_name)].annotation
        return None if value in ("None", "none") and type(None) in get_args(kind) else value


class Data(Section):
    train_files: Annotated[Places, Field(min_length=1)]
    val_files: Places | None = None
    prompt_key: str = "prompt"
    reward_fn_key: str = "data_source"
    train_max_samples: int = -1
    val_max_samples: int = -1
    train_batch_size: Count = 1024
    max_prompt_length: Count = 512
    max_response_length: Count = 512
    filter_overlong_prompts: bool = False
    truncation: Literal["error", "left", "right", "middle"] = "error"
    shuffle: bool = True
    seed: int | None = None
    apply_chat_template_kwargs: dict[str, Any] = {}


class KLControl(Section):
    type: Literal["fixed", "adaptive"] = "fixed"
    kl_coef: NonNegative = 0.001
    target_kl: Positive = 0.1
    horizon: Count = 10000


class Correction(Section):
    rollout_is: Literal["token", "sequence"] | None = None
    rollout_is_threshold: str = "2.0"
    rollout_is_batch_normalize: bool = False
    rollout_rs: str | None = None
    rollout_rs_threshold: str | None = None
    bypass_mode: bool = False

    @property
    def criteria(self) -> list[Criterion]:
        return criteria(self.rollout_rs, self.rollout_rs_threshold) if self.rollout_rs else []

    @property
    def compares(self) -> bool:
        """Whether it needs the learner's log-probs before the update."""
        return not self.bypass_mode and bool(self.rollout_is or self.rollout_rs)

    @model_validator(mode="after")
    def _readable(self) -> Correction:
        bounds(self.rollout_is_threshold)
        if self.criteria and self.bypass_mode:
            raise ValueError("rollout_rs is not supported together with bypass_mode")
        return self


class Algorithm(Section):
    adv_estimator: Literal["gae", "grpo"] = "gae"
    gamma: Fraction = 1.0
    lam: Fraction = 1.0
    norm_adv_by_std_in_grpo: bool = True
    use_kl_in_reward: bool = False
    kl_penalty: KLKind = "kl"
    kl_ctrl: KLControl = KLControl()
    rollout_correction: Correction = Correction()


class Optim(Section):
    lr: NonNegative = 1e-6
    weight_decay: NonNegative = 0.01
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    clip_grad: NonNegative = 1.0
    lr_warmup_steps: int = -1
    lr_warmup_steps_ratio: Fraction = 0.0
    lr_decay_style: Literal["constant", "linear", "cosine"] = "constant"
    min_lr: NonNegative = 0.0

    @model_validator(mode="after")
    def _floor_is_below(self) -> Optim:
        if self.min_lr > self.lr:
            raise ValueError("min_lr is above lr")
        return self


class CriticOptim(Optim):
    lr: NonNegative = 1e-5


class TransformerOverrides(Section):
    """Only fields that change no more than rounding, because the sampler must match the model."""

    fp8: Literal["e4m3", "hybrid"] | None = None
    fp8_recipe: Literal["blockwise"] | None = None
    linear_decoupled_in_proj: bool | None = None
    recompute_granularity: Literal["full", "selective"] | None = None
    recompute_method: Literal["uniform", "block"] | None = None
    recompute_num_layers: Count | None = None
    recompute_modules: list[Literal["core_attn"]] | None = None
    num_layers_in_first_pipeline_stage: Count | None = None
    num_layers_in_last_pipeline_stage: Count | None = None

    @model_validator(mode="after")
    def _complete(self) -> TransformerOverrides:
        if self.recompute_granularity == "full":
            self.recompute_method = self.recompute_method or "uniform"
            self.recompute_num_layers = self.recompute_num_layers or 1
        elif self.recompute_method or self.recompute_num_layers:
            raise ValueError("recompute_method and _num_layers need recompute_granularity=full")
        return self


class Offload(Section):
    param_offload: bool = False
    grad_offload: bool = False
    optimizer_offload: bool = False


class Megatron(Offload):
    """Every role uses the actor's layout."""

    dtype: Literal["bfloat16", "float32"] | None = None
    seed: Annotated[int, Field(ge=0)] = 42
    tensor_model_parallel_size: Count = 1
    pipeline_model_parallel_size: Count = 1
    context_parallel_size: Count = 1
    expert_model_parallel_size: Count = 1
    use_distributed_optimizer: bool = True
    override_transformer_config: TransformerOverrides = TransformerOverrides()

    @property
    def layout(self) -> dict[str, int]:
        return {
            "tp": self.tensor_model_parallel_size,
            "pp": self.pipeline_model_parallel_size,
            "cp": self.context_parallel_size,
            "ep": self.expert_model_parallel_size,
        }

    @property
    def fewest_ranks(self) -> int:
        """Experts are split over the context- and data-parallel ranks."""
        tp, pp, cp, ep = self.layout.values()
        return tp * pp * math.lcm(cp, ep)


class Update(Section):
    """How the actor or the critic goes through a batch."""

    optim: Optim = Optim()
    ppo_mini_batch_size: Count = 256
    ppo_epochs: Count = 1
    shuffle: bool = False
    data_loader_seed: int = 42
    use_dynamic_bsz: bool = False
    ppo_micro_batch_size_per_gpu: Count | None = None
    ppo_max_token_len_per_gpu: Count = 16384
    loss_agg_mode: Aggregation = "token-mean"
    loss_scale_factor: Positive | None = None


class Actor(Update):
    clip_ratio: NonNegative = 0.2
    clip_ratio_low: NonNegative | None = 0.2
    clip_ratio_high: NonNegative | None = 0.2
    clip_ratio_c: Annotated[float, Field(gt=1)] = 3.0
    entropy_coeff: float = 0.0
    use_kl_loss: bool = False
    kl_loss_coef: NonNegative = 0.001
    kl_loss_type: KLKind = "low_var_kl"
    megatron: Megatron = Megatron()


class Adapted(Section):
    lora_rank: Annotated[int, Field(ge=0)] = 0
    lora_alpha: Positive = 16
    target_modules: Annotated[Names, Field(min_length=1)] = ["all-linear"]
    exclude_modules: Names | None = None


class CriticModel(Adapted):
    path: Place | None = None


class Critic(Update):
    enable: bool | None = None
    optim: CriticOptim = CriticOptim()
    ppo_max_token_len_per_gpu: Count = 32768
    cliprange_value: NonNegative = 0.5
    model: CriticModel = CriticModel()
    megatron: Offload = Offload()


class ReferenceOffload(Section):
    param_offload: bool = False


class Reference(Section):
    megatron: ReferenceOffload = ReferenceOffload()


class Validation(Section):
    n: Count = 1
    temperature: NonNegative = 0.0
    top_k: int = -1
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0


class Rollout(Section):
    n: Count = 1
    temperature: Positive = 1.0
    top_k: int = -1
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    seed: Annotated[int, Field(ge=0)] = 42
    ignore_eos: bool = False
    enforce_eager: bool = False
    free_cache_engine: bool = True
    gpu_memory_utilization: Annotated[float, Field(gt=0, lt=1)] = 0.5
    max_num_seqs: Count = 256
    max_num_batched_tokens: Count = 8192
    prompt_length: Count | None = None
    response_length: Count | None = None
    max_model_len: Count | None = None
    val_kwargs: Validation = Validation()


class ActorModel(Adapted):
    path: Place


class ActorRolloutRef(Section):
    model: ActorModel
    actor: Actor = Actor()
    ref: Reference = Reference()
    rollout: Rollout = Rollout()


class RewardFunction(Section):
    path: Place | None = None
    name: str = "compute_score"
    reward_kwargs: dict[str, Any] = Field(default={}, repr=False)


class RewardManager(Section):
    name: Literal["naive", "dapo"] = "naive"


class OverlongBuffer(Section):
    enable: bool = False
    len: Annotated[int, Field(ge=0)] | None = None
    penalty_factor: NonNegative = 1.0
    log: bool = False


class ManagerOptions(Section):
    overlong_buffer_cfg: OverlongBuffer = OverlongBuffer()
    max_resp_len: Count | None = None


class Reward(Section):
    custom_reward_function: RewardFunction = RewardFunction()
    num_workers: Count | None = None
    skip_special_tokens: bool = True
    timeout: Annotated[float, Field(gt=0, le=86400)] = 300
    reward_manager: RewardManager = RewardManager()
    reward_kwargs: ManagerOptions = ManagerOptions()

    @model_validator(mode="after")
    def _buffer_fits(self) -> Reward:
        buffer, limit = self.reward_kwargs.overlong_buffer_cfg, self.reward_kwargs.max_resp_len
        if buffer.enable and self.reward_manager.name != "dapo":
            logger.warning("overlong_buffer_cfg has no effect unless the reward manager is dapo.")
            buffer.enable = False
        if buffer.enable and not 0 < (buffer.len or 0) <= (limit or 0):
            raise ValueError(
                "reward_kwargs needs max_resp_len, and overlong_buffer_cfg.len from 1 to that"
            )
        return self


class Trainer(Section):
    total_epochs: Count = 30
    total_training_steps: Count | None = None
    critic_warmup: Annotated[int, Field(ge=0)] = 0
    device: Literal["cuda", "cpu"] | None = None
    nnodes: Count = 1
    n_gpus_per_node: Count | None = None
    save_freq: int = -1
    rolling_save_minutes: NonNegative = 30
    test_freq: int = -1
    val_before_train: bool = True
    logger: Annotated[list[Backend], BeforeValidator(_listed)] = ["console", "tensorboard"]
    log_val_generations: Annotated[int, Field(ge=0)] = 0
    rollout_data_dir: Place | None = None
    validation_data_dir: Place | None = None
    project_name: str = "verl_examples"
    experiment_name: str = "gsm8k"
    default_local_dir: Place | None = None
    resume_mode: Literal["auto", "disable", "resume_path"] = "auto"
    resume_from_path: Place | None = None
    resume_weights_only: bool = False
    max_actor_ckpt_to_keep: Count | None = None
    max_restarts: Annotated[int, Field(ge=0)] = 3

    @model_validator(mode="after")
    def _has_a_path(self) -> Trainer:
        if self.resume_mode == "resume_path" and not self.resume_from_path:
            raise ValueError("resume_mode=resume_path needs resume_from_path")
        return self


CRITIC_FOLLOWS_ACTOR = (
    "ppo_mini_batch_size",
    "ppo_epochs",
    "shuffle",
    "data_loader_seed",
    "use_dynamic_bsz",
    "loss_agg_mode",
    "loss_scale_factor",
)


class Config(Section):
    data: Data
    actor_rollout_ref: ActorRolloutRef
    reward: Reward = Reward()
    algorithm: Algorithm = Algorithm()
    critic: Critic = Critic()
    trainer: Trainer = Trainer()
    _interpolations: dict[Path, str] = {}

    @property
    def actor(self) -> Actor:
        return self.actor_rollout_ref.actor

    @property
    def rollout(self) -> Rollout:
        return self.actor_rollout_ref.rollout

    @property
    def data_seed(self) -> int:
        return self.actor.megatron.seed if self.data.seed is None else self.data.seed

    @property
    def has_critic(self) -> bool:
        return self.algorithm.adv_estimator == "gae"

    @property
    def has_reference(self) -> bool:
        return self.actor.use_kl_loss or self.algorithm.use_kl_in_reward

    @property
    def updates(self) -> dict[str, Update]:
        """The sections of the models that are trained, by their keys."""
        critic: dict[str, Update] = {"critic": self.critic} if self.has_critic else {}
        return {"actor_rollout_ref.actor": self.actor, **critic}

    def record_as(self, interpolations: dict[Path, str]) -> None:
        """Have `recorded` give these texts for the arguments that came from the environment."""
        self._interpolations = interpolations

    def recorded(self) -> dict[str, Any]:
        """The settings in JSON's types, for files, logs and W&B. It holds no secret.

        An argument of the reward function or chat template that came from the environment is given
        as its interpolation. Any other text among the reward function's becomes `WITHHELD`.
        """
        tree = escaped(self.model_dump(mode="json"))
        data, function = tree["data"], tree["reward"]["custom_reward_function"]
        data["apply_chat_template_kwargs"] = with_interpolations(
            escaped(self.data.apply_chat_template_kwargs),
            ("data", "apply_chat_template_kwargs"),
            self._interpolations,
        )
        function["reward_kwargs"] = with_interpolations(
            without_texts(self.reward.custom_reward_function.reward_kwargs),
            ("reward", "custom_reward_function", "reward_kwargs"),
            self._interpolations,
        )
        return tree

    def ranks(self, gpus_per_node: int = 0) -> int:
        """The number of workers. Where no GPUs are known, the fewest that the layout needs."""
        megatron, nodes = self.actor.megatron, self.trainer.nnodes
        fewest = megatron.fewest_ranks
        ranks = nodes * (self.trainer.n_gpus_per_node or gpus_per_node) or math.lcm(fewest, nodes)
        if ranks % fewest:
            sizes = ", ".join(f"{axis.upper()}={size}" for axis, size in megatron.layout.items())
            raise InputError(
                f"trainer.nnodes x trainer.n_gpus_per_node is {ranks}, but {sizes} need a "
                f"multiple of {fewest}."
            )
        return ranks

    @model_validator(mode="after")
    def _restated_settings_agree(self) -> Config:
        """verl lets these keys depart from the ones that they follow, which changes the result."""
        data, rollout = self.data, self.rollout
        lengths = {"prompt": data.max_prompt_length, "response": data.max_response_length}
        for part, length in lengths.items():
            if getattr(rollout, f"{part}_length") not in (None, length):
                raise ValueError(
                    f"actor_rollout_ref.rollout.{part}_length must equal data.max_{part}_length "
                    f"({length})"
                )
        if rollout.max_model_len and rollout.max_model_len < sum(lengths.values()):
            raise ValueError(
                "actor_rollout_ref.rollout.max_model_len must hold data.max_prompt_length and "
                f"data.max_response_length ({sum(lengths.values())} tokens)"
            )
        if self.critic.enable not in (None, self.has_critic):
            raise ValueError("critic.enable: there is a critic just when adv_estimator is gae")
        return self

    @model_validator(mode="after")
    def _resolve(self) -> Config:
        for name in set(CRITIC_FOLLOWS_ACTOR) - self.critic.model_fields_set:
            setattr(self.critic, name, getattr(self.actor, name))
        reference = self.actor_rollout_ref.ref.megatron
        if "param_offload" not in reference.model_fields_set:
            reference.param_offload = self.actor.megatron.param_offload
        for key, update in self.updates.items():
            if self.data.train_batch_size % update.ppo_mini_batch_size:
                raise ValueError(
                    f"{key}.ppo_mini_batch_size ({update.ppo_mini_batch_size}) must divide "
                    f"data.train_batch_size ({self.data.train_batch_size}); both count prompts"
                )
        trainer = self.trainer
        if trainer.default_local_dir is None:
            trainer.default_local_dir = (
                f"checkpoints/{trainer.project_name}/{trainer.experiment_name}"
            )
        return self
