"""bfloat16 for the products that bear it, on a processor that has it."""

import torch
from torch import nn

from pipeline.fast import switch
from pipeline.nets.twins import NormalizedTwinMLP


def lower_precision(network: nn.Module) -> None:
    """A processor with no instructions for bfloat16 is slower at it than at float32."""
    if switch.enabled and torch.cpu._is_avx512_bf16_supported():
        for layers in network.modules():
            if isinstance(layers, NormalizedTwinMLP) and layers.means.is_cpu:
                layers.precision = torch.bfloat16
