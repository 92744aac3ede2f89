"""Running one stock GDN layer."""

import torch

from mcore_patches.check import outcome
from mcore_patches.check.layers import gdn_layer as gdn_layer

from .layouts import packed_params


def layer_outcome(layer, lengths=(5, 64, 67), packed=True):
    """The output for fixed inputs, and every gradient."""

    def forward(x):
        if packed:
            return layer(x, None, packed_seq_params=packed_params(lengths)[0])[0]
        return torch.cat([layer(sequence, None)[0] for sequence in x.split(lengths)])

    return outcome.layer_outcome(layer, forward, *outcome.random_inputs(layer, lengths))
