"""A collector that needs no training."""

import torch

from pyro_swag import SWAG


def jittered(net):
    swag = SWAG(net)
    for _ in range(6):
        for parameter in net.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        swag.collect()
    return swag
