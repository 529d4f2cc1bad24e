"""A collector's snapshots and restarts, read as its own posterior or as a published estimator."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ..core.errors import SWAGError, check_choice, check_count, check_positive
from ..core.estimators import PUBLISHED_SCALES, VARIANTS, check_collected, estimate, scaled_gaussian
from ..core.gaussian import LowRankGaussian
from ..core.memory import check_memory
from ..core.mixture import Empirical, Mixture
from ..core.moments import RunningMoments
from ..core.randomness import deal
from .batches import Unpack
from .descent import Restart
from .draws import Draw, Drawing, Tuning
from .evaluation import DrawRunner
from .posterior import NetworkPosterior
from .tuning import RESTART_SHARE
from .weights import NetworkWeights

#: The name under which the collector's own tuning is kept, beside those of its variants.
OWN = "collector"


@dataclass
class Collection:
    """What a collector shares with its variants.

    Attributes:
        annealed: The mean weights after training at a rate that falls to zero.
        group: The processes that share the training rows, if the network is data parallel.
        cache: The last Gaussian drawn from, by centre and scales. It shares the moments' memory.
    """

    moments: RunningMoments
    tunings: dict[str, Tuning] = field(default_factory=dict)
    restarts: list[Restart] = field(default_factory=list)
    annealed: Tensor | None = None
    group: Any = None
    cache: dict[tuple, LowRankGaussian] = field(default_factory=dict)

    def follow_moments(self) -> None:
        """Keep everything on the device of the moments, and in their precision."""
        mean = self.moments.mean
        self.cache.clear()
        self.restarts = [Restart(point.to(mean), buffers) for point, buffers in self.restarts]
        self.annealed = None if self.annealed is None else self.annealed.to(mean)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "group": None, "cache": {}}


class Variant(NetworkPosterior):
    """A live view of a collector as one estimator, with its own tuning. See `SWAG.variant`."""

    _has_published_width = True
    #: Whether this is the collector itself, which alone has restarts and a choice of centre.
    _is_collector = False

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
        return self.collection.tunings.get(self._tuning_name, Tuning())

    @tuning.setter
    def tuning(self, tuning: Tuning) -> None:
        self.collection.tunings[self._tuning_name] = tuning

    @property
    def default_scales(self) -> tuple[float, float]:
        return PUBLISHED_SCALES.get(self.variant_name, (0.0, 0.0))

    @property
    def centres(self) -> tuple[str, ...]:
        if not (self._is_collector and self.variant_name == "swag"):
            return ("mean",)
        held = {"last": not self.moments.sketch, "annealed": self.collection.annealed is not None}
        return ("mean", *(name for name in held if held[name]))

    @property
    def num_restarts(self) -> int:
        return len(self.collection.restarts) if self._is_collector else 0

    def posterior(self, scale: float = 1.0, *, tuning: Tuning | None = None) -> Distribution:
        """The main distribution of the flat weights, in ``named_parameters()`` order.

        A `LowRankMultivariateNormal` for the Gaussian variants, in float32 at least, which later
        snapshots do not change. `scale` multiplies its covariance, tuned or not.
        """
        self._check_ready()
        if self.variant_name not in PUBLISHED_SCALES:
            return estimate(self.moments, self.variant_name)
        tuning = tuning or self.tuning
        gaussian = scaled_gaussian(self.moments, *self._scales(tuning, scale))
        gaussian.loc = self._centre(tuning).clone()
        return gaussian

    def distribution(self, *, tuning: Tuning | None = None) -> Distribution:
        return self._with_restarts(self.posterior(tuning=tuning), tuning or self.tuning)

    def sample(
        self, n: int = 1, generator: torch.Generator | None = None, *, scale: float = 1.0
    ) -> Tensor:
        """`n` draws of the flat weights, as an (n, P) tensor. `scale` is as for `posterior`."""
        n = check_count("The number of draws", n)
        self._check_ready()
        main: Any
        if self.variant_name in PUBLISHED_SCALES:
            main = self._centred(self.tuning, scale)
        else:
            mean = self.moments.mean
            check_memory(n * mean.nbytes, mean.device, f"Holding {n:,} draws", "Draw fewer.")
            points = [mean] if self.variant_name == "swa" else [*self.moments.snapshots()]
            main = Empirical(torch.stack(points))
        return self._with_restarts(main, self.tuning).draw(n, generator)

    def _draws(self, wanted: Drawing) -> Iterator[Draw]:
        self._check_ready()
        num_samples, generator, _, tuning = wanted
        share = self._restart_share(tuning)
        if num_samples == 1 and 0 < share < 1:
            share = deal(1, [1 - share, share], generator)[1]
        most = num_samples if share == 1 else num_samples // 2
        count = min(self.num_restarts, most) if share else 0
        main, restarts = num_samples - count, self.collection.restarts
        if share < 1:
            main, flats = self._main_draws(wanted._replace(num_samples=main))
            yield from (Draw(self.weights, flat, (1 - share) / main, tuning) for flat in flats)
        # Each restart was trained to its end, so its BatchNorm statistics are its own.
        chosen = deal(count, [1] * len(restarts), generator) if count else []
        for point, buffers in compress(restarts, chosen):
            yield Draw(self.weights, point.clone(), share / count, tuning, False, buffers)

    def swa_network(self, bn_data: Any = None, *, unpack: Unpack | None = None) -> nn.Module:
        """A copy of the network, in eval mode, with the averaged weights.

        `bn_data` and `unpack` are as for `predict`.
        """
        draw = next(Variant(self.weights, self.collection, "swa").draws(1))
        return DrawRunner(bn_data, unpack).copy(draw)

    @property
    def _tuning_name(self) -> str:
        return OWN if self._is_collector else self.variant_name

    def _main_draws(self, wanted: Drawing) -> tuple[int, Iterable[Tensor]]:
        """How many different draws there are, up to those wanted, and their flat weights."""
        count, generator, antithetic, tuning = wanted
        if self.variant_name == "empirical":
            return min(count, self.moments.filled), islice(self.moments.snapshots(), count)
        if self.variant_name == "swa" or tuning.diagonal_scale == tuning.low_rank_scale == 0:
            # A copy, since some layers mask or clip their weights in place as they run.
            return 1, [self._centre(tuning).clone()]
        return count, self._centred(tuning).stream(count, generator, antithetic)

    def _check_ready(self) -> None:
        check_collected(self.moments, self.variant_name)
        before = self.moments.mean
        self.moments.move_to(self.weights.reference())
        if self.moments.mean is not before:
            self.collection.follow_moments()

    def _restart_share(self, tuning: Tuning) -> float:
        if not self.num_restarts:
            return 0.0
        return RESTART_SHARE if tuning.restart_share is None else tuning.restart_share

    def _with_restarts(self, main: Any, tuning: Tuning) -> Any:
        if not (share := self._restart_share(tuning)):
            return main
        restarts = Empirical(torch.stack([each.point for each in self.collection.restarts]))
        return Mixture([main, restarts], [1 - share, share])

    def _centre(self, tuning: Tuning) -> Tensor:
        name = check_choice("centre", tuning.centre or "mean", self.centres)
        if name == "annealed" and self.collection.annealed is not None:
            return self.collection.annealed
        return next(self.moments.snapshots()) if name == "last" else self.moments.mean

    def _scales(self, tuning: Tuning, scale: float = 1.0) -> tuple[float, float]:
        chosen = (tuning.diagonal_scale, tuning.low_rank_scale)
        diagonal, low_rank = (
            check_positive("scale", scale) * (default if value is None else value)
            for value, default in zip(chosen, self.default_scales, strict=True)
        )
        if not (diagonal or low_rank):
            raise SWAGError("Both scales are zero. For the mean alone, use variant('swa').")
        return diagonal, low_rank

    def _centred(self, tuning: Tuning, scale: float = 1.0) -> LowRankGaussian:
        """The Gaussian to draw from, which must be dropped before the next snapshot."""
        cache, scales = self.collection.cache, self._scales(tuning, scale)
        if (key := (tuning.centre, scales)) not in cache:
            cache.clear()
            with torch.inference_mode(False):
                gaussian = self._gaussian(scales)
                gaussian.loc = self._centre(tuning)
            cache[key] = gaussian
        return cache[key]

    def _gaussian(self, scales: tuple[float, float]) -> LowRankGaussian:
        return scaled_gaussian(self.moments, *scales, detach=False)
