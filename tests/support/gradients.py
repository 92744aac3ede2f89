"""Gradients of mcore and transformers models, under one set of names."""

import torch
from safetensors.torch import load_file

import mcore_compat
from mcore_trainer.models.names import transformers_parts

from .models import oracle, oracle_log_probs


def gradients(model):
    """By transformers' names. An expert that no token chose may have no gradient."""
    weights = mcore_compat.named_weights(model)
    grads = {
        name: torch.zeros_like(x) if x.grad is None else x.grad
        for name, x in weights.items()
        if x.requires_grad
    }
    parts = transformers_parts(grads, model.config, model.source.config.model_type)
    return {name: part.read().float().cpu() for name, part in parts.items()}


def oracle_gradients(model, folder):
    """Saved as if they were weights, which gives them the names that checkpoints use."""
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.data = parameter.grad
    model.save_pretrained(folder)
    saved = load_file(folder / "model.safetensors")
    return {k: v for k, v in saved.items() if "e_score" not in k and ".indexer." not in k}


def _backward(scores):
    weights = torch.randn(len(scores), generator=torch.Generator().manual_seed(2))
    (scores.cpu() @ weights).backward()
    return scores.detach().cpu()


def outcome(model, run, sequences, indexer=False, **options):
    """Log-probs, and the gradients of a fixed random sum of them."""
    model.zero_grad()
    scores = _backward(run(model, sequences, **options))
    return scores, {k: v for k, v in gradients(model).items() if indexer or ".indexer." not in k}


def oracle_outcome(folder, sequences):
    model = oracle(folder)
    scores = _backward(torch.cat([oracle_log_probs(model, x) for x in sequences]))
    return scores, oracle_gradients(model, folder / "gradients")
