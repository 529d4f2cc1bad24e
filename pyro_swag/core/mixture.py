"""An equal mixture of distributions over one flat vector."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from .gaussian import LowRankGaussian
from .memory import check_memory


class EqualMixture(TorchDistribution):
    """Unlike `MixtureSameFamily`, it takes components of different ranks and copies none."""

    arg_constraints: dict[str, Any] = {}
    support = constraints.real_vector

    def __init__(self, components: Sequence[Any], batch_shape: Sequence[int] = ()) -> None:
        self.components = list(components)
        super().__init__(torch.Size(batch_shape), components[0].event_shape, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "EqualMixture":
        return EqualMixture(self.components, batch_shape)

    @property
    def mean(self) -> Tensor:
        return torch.stack([part.mean for part in self.components]).mean(0).expand(self.shape())

    @property
    def variance(self) -> Tensor:
        mean = self.mean
        spreads = [part.variance + (part.mean - mean).square() for part in self.components]
        return torch.stack(spreads).mean(0)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self.shape(torch.Size(sample_shape))
        return self.draw(shape[:-1].numel()).reshape(shape)

    @torch.no_grad()
    def draw(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        """`count` draws as a (count, P) tensor."""
        like = self.components[0].mean
        check_memory(count * like.nbytes, like.device, f"Holding {count:,} draws", "Draw fewer.")
        device = "cpu" if generator is None else generator.device
        chosen = torch.randint(len(self.components), (count,), generator=generator, device=device)
        out = like.new_empty(count, *self.event_shape)
        for number, part in enumerate(self.components):
            rows = (chosen == number).nonzero()[:, 0]
            if len(rows):
                is_drawable = isinstance(part, LowRankGaussian | EqualMixture)
                out[rows] = (
                    part.draw(len(rows), generator) if is_drawable else part.sample(rows.shape)
                )
        return out

    def log_prob(self, value: Tensor) -> Tensor:
        each = torch.stack([part.log_prob(value) for part in self.components])
        mixed = each.logsumexp(0) - math.log(len(self.components))
        return mixed.expand(torch.broadcast_shapes(mixed.shape, self.batch_shape))
