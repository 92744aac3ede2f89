"""A whole job: its checked inputs, and the call that runs it."""

from __future__ import annotations

import logging
from contextlib import closing
from pathlib import Path
from typing import Any

from .config import Config
from .data import Prompt, at_most, check_fit, read_prompts
from .epochs import last_step
from .errors import InputError
from .loggers import check_loggers
from .models.source import Source
from .models.stages import check_stages
from .rewards.pool import Rewards, check_sources
from .run import Run
from .run_folder import RunFolder
from .tokenizer import load_tokenizer
from .workers.cluster import may_import_ray, ray_cluster

logger = logging.getLogger(__name__)


class Job:
    """Building it checks everything that can be checked without a worker."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.folder = RunFolder(str(config.trainer.default_local_dir))
        for model in (config.actor_rollout_ref.model, config.critic.model):
            if model.path and (local := Path(model.path).expanduser()).is_dir():
                model.path = str(local.absolute())  # Workers may have another working folder.
        check_loggers(config)
        config.ranks()
        source = Source.find(config.actor_rollout_ref.model.path, weights=False)
        self.tokenizer = load_tokenizer(source)
        self.sources = {"actor": source}
        if config.has_critic:
            self.sources["critic"] = _critic_source(config, source, self.tokenizer)
        megatron = config.actor.megatron
        fields = megatron.override_transformer_config
        ends = fields.num_layers_in_first_pipeline_stage, fields.num_layers_in_last_pipeline_stage
        for each in self.sources.values():
            check_stages(each.text, megatron.pipeline_model_parallel_size, *ends)
        stop_tokens = source.stop_tokens() | {self.tokenizer.eos_token_id}
        self.stop_tokens = frozenset(token for token in stop_tokens if token is not None)
        data = config.data
        self.prompts = self._read(data.train_files, data.train_max_samples)
        self.held_out = self._read(data.val_files or [], data.val_max_samples)
        self.steps = _count_steps(config, self.prompts)
        with may_import_ray():
            self.rewards = Rewards(config.reward)

    def _read(self, files: list[str], limit: int) -> list[Prompt]:
        config = self.config
        prompts = read_prompts(files, self.tokenizer, config.data)
        check_sources(config.reward, prompts)
        prompts = at_most(limit, prompts, config.data, config.data_seed)
        check_fit(prompts, self.tokenizer, self.sources["actor"])
        return prompts

    def run(self) -> None:
        with closing(self.rewards), self.folder.claim() as lock:
            run = Run(self, lock)
            if run.is_finished():
                logger.info("Nothing is left to train: %s is at the last step.", self.folder.path)
                return
            with ray_cluster() as cluster:
                run.finish(cluster)
        logger.info("Finished. Metrics and the trained model are in %s", self.folder.path)


def _critic_source(config: Config, actor: Source, tokenizer: Any) -> Source:
    if config.critic.model.path in (None, config.actor_rollout_ref.model.path):
        return actor
    critic = Source.find(str(config.critic.model.path), weights=False)
    # Models of one family may each add special tokens of their own, so only clashes count.
    theirs = load_tokenizer(critic).get_vocab() if critic.has_tokenizer else {}
    ours = tokenizer.get_vocab()
    clash = any(theirs.get(token, id_) != id_ for token, id_ in ours.items())
    if clash or critic.text.vocab_size <= max(ours.values()):
        raise InputError(
            f"critic.model.path: {critic.name} has another vocabulary than the actor, whose "
            "tokens it has to read."
        )
    return critic


def _count_steps(config: Config, prompts: list[Prompt]) -> int:
    if len(prompts) < config.data.train_batch_size:
        raise InputError(
            f"data.train_files has {len(prompts)} usable prompts, fewer than "
            f"data.train_batch_size={config.data.train_batch_size}."
        )
    return last_step(len(prompts), config)
