"""One published estimator, read from a collector's snapshots."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ..core.errors import SWAGError, check_choice, check_count, check_positive
from ..core.estimators import (
    PUBLISHED_SCALES,
    VARIANTS,
    check_collected,
    estimate,
    scaled_gaussian,
)
from ..core.gaussian import LowRankGaussian
from ..core.memory import check_memory
from ..core.moments import RunningMoments
from .batches import Unpack
from .evaluation import DrawRunner
from .likelihoods import Likelihood
from .posterior import Draw, Tuning, agreed_likelihood, deal
from .tuning import Tunable
from .weights import NetworkWeights


@dataclass
class Collection:
    """What all variants of one collector share."""

    moments: RunningMoments
    tunings: dict[str, Tuning] = field(default_factory=dict)
    #: The last Gaussian drawn from, by its scales. It shares the moments' memory.
    cache: dict[tuple[float, float], LowRankGaussian] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "cache": {}}


class Variant(Tunable):
    """A live view of a collector as one estimator, with its own tuning. See `SWAG.variant`."""

    _has_published_width = True

    def __init__(self, weights: NetworkWeights, collection: Collection, name: str) -> None:
        self.weights = weights
        self.collection = collection
        self.variant_name = check_choice("variant", name, VARIANTS)
        if name == "empirical" and collection.moments.sketch:
            raise SWAGError("A sketch keeps no snapshots. For 'empirical', pass sketch=False.")

    @property
    def moments(self) -> RunningMoments:
        return self.collection.moments

    @property
    def tuning(self) -> Tuning:
        return self.collection.tunings.get(self.variant_name, Tuning())

    @tuning.setter
    def tuning(self, tuning: Tuning) -> None:
        self.collection.tunings[self.variant_name] = tuning

    @property
    def default_scales(self) -> tuple[float, float]:
        return PUBLISHED_SCALES.get(self.variant_name, (0.0, 0.0))

    def posterior(self, scale: float = 1.0, *, tuning: Tuning | None = None) -> Distribution:
        """The distribution of the flat weights, in ``named_parameters()`` order.

        A `LowRankMultivariateNormal` for the Gaussian variants, in float32 at least, which later
        snapshots do not change. `scale` multiplies its covariance, tuned or not.
        """
        self._check_ready()
        if self.variant_name not in PUBLISHED_SCALES:
            return estimate(self.moments, self.variant_name)
        return scaled_gaussian(self.moments, *self._scales(tuning or self.tuning, scale))

    def sample(
        self, n: int = 1, generator: torch.Generator | None = None, *, scale: float = 1.0
    ) -> Tensor:
        """`n` draws of the flat weights, as an (n, P) tensor."""
        n = check_count("The number of draws", n)
        self._check_ready()
        if self.variant_name in PUBLISHED_SCALES:
            return self._gaussian(self._scales(self.tuning, scale)).draw(n, generator)
        mean = self.moments.mean
        check_memory(n * mean.nbytes, mean.device, f"Holding {n:,} draws", "Draw fewer at a time.")
        points = (
            mean[None] if self.variant_name == "swa" else torch.stack([*self.moments.snapshots()])
        )
        device = mean.device if generator is None else generator.device
        return points[
            torch.randint(len(points), (n,), generator=generator, device=device).to(mean.device)
        ]

    def draws(
        self,
        num_samples: int,
        generator: torch.Generator | None = None,
        antithetic: bool = False,
        tuning: Tuning | None = None,
    ) -> Iterator[Draw]:
        self._check_ready()
        tuning = tuning or self.tuning
        flats: Iterator[Tensor]
        if self.variant_name == "swa":
            # A copy, since some layers mask or clip their weights in place as they run.
            count, flats = 1, iter([self.moments.mean.clone()])
        elif self.variant_name == "empirical":
            count = min(num_samples, self.moments.filled)
            flats = islice(self.moments.snapshots(), count)
        else:
            count = num_samples
            flats = self._gaussian(self._scales(tuning)).stream(count, generator, antithetic)
        return (Draw(self.weights, flat, 1 / count, tuning) for flat in flats)

    def swa_network(self, bn_data: Any = None, *, unpack: Unpack | None = None) -> nn.Module:
        """A copy of the network, in eval mode, with the averaged weights.

        `bn_data` and `unpack` are as for `predict`.
        """
        draw = next(Variant(self.weights, self.collection, "swa").draws(1))
        return DrawRunner(self.weights.network, bn_data, unpack).copy(draw)

    def _equal_draws(
        self, count: int, generator: torch.Generator | None, tuning: Tuning | None = None
    ) -> Iterator[Draw]:
        self._check_ready()
        if self.variant_name != "empirical":
            return super()._equal_draws(count, generator, tuning)
        every = self.draws(self.moments.filled, tuning=tuning)
        repeats = deal(count, [1] * self.moments.filled, generator)
        return (draw for draw, times in zip(every, repeats, strict=True) for _ in range(times))

    def _known_likelihood(self) -> Likelihood | None:
        """All variants run one network, so an untuned one takes the others' likelihood."""
        others = (tuning.tuned_likelihood() for tuning in self.collection.tunings.values())
        return super()._known_likelihood() or agreed_likelihood(others, "other variants")

    def _check_ready(self) -> None:
        check_collected(self.moments, self.variant_name)
        before = self.moments.mean
        self.moments.move_to(self.weights.reference())
        if self.moments.mean is not before:
            self.collection.cache.clear()

    def _scales(self, tuning: Tuning, scale: float = 1.0) -> tuple[float, float]:
        chosen = (tuning.diagonal_scale, tuning.low_rank_scale)
        diagonal, low_rank = (
            check_positive("scale", scale) * (default if value is None else value)
            for value, default in zip(chosen, self.default_scales, strict=True)
        )
        if not (diagonal or low_rank):
            raise SWAGError("Both scales are zero. For the mean alone, use variant('swa').")
        return diagonal, low_rank

    def _gaussian(self, scales: tuple[float, float]) -> LowRankGaussian:
        cache = self.collection.cache
        if scales not in cache:
            cache.clear()
            with torch.inference_mode(False):
                cache[scales] = scaled_gaussian(self.moments, *scales, detach=False)
        return cache[scales]
