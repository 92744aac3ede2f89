"""Core-attention recompute with QK layernorm under verl's patch. Unpatched, the process may die."""

import sys
from pathlib import Path

import torch

import mcore_trainer

mcore_trainer.initialize()

from verl.models.mcore import patch  # noqa: E402

import mcore_compat  # noqa: E402
from support.gradients import oracle_outcome, outcome  # noqa: E402
from support.layouts import RECOMPUTE  # noqa: E402
from support.models import random_sequences  # noqa: E402
from support.stock import packed_log_probs, stock_model  # noqa: E402

if not torch.cuda.is_available():
    torch.Tensor.record_stream = lambda *args: None
patch.apply_patch_megatron_recomputation_backward()
folder, sequences = Path(sys.argv[1]), random_sequences(13, 5)
model = stock_model(folder, mcore_compat.block_spec, **RECOMPUTE["core_attn"])
expected = oracle_outcome(folder, sequences)
print("backward begins", flush=True)
torch.testing.assert_close(
    outcome(model, packed_log_probs, sequences), expected, atol=1e-4, rtol=1e-4
)
