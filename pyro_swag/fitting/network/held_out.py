"""Scoring a network's Gaussians on rows that its training has not seen."""

import itertools
import math
from collections.abc import Mapping
from functools import partial

import torch
from pyro import poutine
from torch import Tensor

from ...core.gaussian import LowRankGaussian, spawn_generator
from ...core.scale_search import is_measurable
from ...core.validation import unvalidated
from ...models.architecture import Architecture
from ...models.calls import Call
from ...models.log_joint import Bind
from ...models.observations import held_out_terms
from ...models.serving import Serving
from ...models.target import Target
from ...models.vectorize import DrawMapper, Values

#: A default gives way only to a choice that still wins without this many of its best rows, or a
#: tenth of them if that is fewer. Among a few dozen rows, three outliers can outweigh the rest.
OUTLIERS, MOST_OUTLIER_SHARE = 3, 0.1
#: Draws that score a candidate. They come in mirrored pairs, which cancels most of their noise.
SCORING_DRAWS = 16
#: Draws are scored together in about this much memory. More would only fall out of the cache.
SCORING_BYTES = 32 << 20
#: A noise scale's logarithm moves in these steps, coarse and then fine, and at most this far.
#: The finest step is only for the final value.
NOISE_STEPS, MOST_NOISE_SHIFT = (0.6, 0.15, 0.05), 12.0

#: What to add to each noise scale's unconstrained value, by name.
Shifts = Mapping[str, float]


class HeldOut:
    """Gives each held-out observation's log predictive density, as the fitted guide would.

    Every candidate is scored with the same random numbers, so luck does not decide among them.
    """

    def __init__(
        self,
        target: Target,
        serving: Serving | None,
        architecture: Architecture,
        calls: list[Call],
        generator: torch.Generator,
    ) -> None:
        self._target, self._architecture = target, architecture
        self._model = serving.wrap(target.model) if serving else target.model
        self._seed = spawn_generator(generator).initial_seed()
        example = {"point": target.start}
        self._mappers = [
            DrawMapper(partial(self._terms, call), example, SCORING_BYTES) for call in calls
        ]

    def draws(self, gaussian: LowRankGaussian) -> Tensor:
        """Mirrored pairs of weights. Latents outside the network stay at their means."""
        half = gaussian.draw(SCORING_DRAWS // 2, torch.Generator("cpu").manual_seed(self._seed))
        for place in self._architecture.outside.values():
            half[:, place] = gaussian.loc[place]
        return torch.cat([half, 2 * gaussian.loc - half])

    def log_densities(self, draws: Tensor, params: Tensor, shifts: Shifts) -> Tensor:
        """One for each observation, under the equal mixture of `draws`."""
        size = self._target.size
        offsets = torch.zeros_like(self._architecture.sizes)
        for name, shift in shifts.items():
            offsets[self._architecture.noise[name]] = shift
        with self._target.using(params + offsets[size:]):
            parts = [
                mapper(len(draws), lambda rows: {"point": draws[rows] + offsets[:size]})["terms"]
                for mapper in self._mappers
            ]
        terms = torch.cat(parts, dim=1).cpu().double().nan_to_num(-math.inf, neginf=-math.inf)
        return terms.logsumexp(0) - math.log(len(draws))

    def with_best_noise(self, draws: Tensor, params: Tensor) -> Tensor:
        """The log densities, with the noise scales moved if the gain from that is clear."""
        unshifted = self.log_densities(draws, params, {})
        best = self._search(draws, params, unshifted, NOISE_STEPS[:-1])[0]
        return best if is_clearly_better(best, unshifted) else unshifted

    def best_noise(self, gaussian: LowRankGaussian, params: Tensor) -> dict[str, Tensor]:
        """The unconstrained value of each noise scale that suits these rows best."""
        if not self._architecture.noise:
            return {}
        draws, centre = self.draws(gaussian), torch.cat([gaussian.loc, params])
        shifts = self.best_shifts(draws, params)
        return {name: centre[at] + shifts[name] for name, at in self._architecture.noise.items()}

    def best_shifts(self, draws: Tensor, params: Tensor) -> Shifts:
        if not self._architecture.noise:
            return {}
        unshifted = self.log_densities(draws, params, {})
        return self._search(draws, params, unshifted, NOISE_STEPS)[1]

    def _search(
        self, draws: Tensor, params: Tensor, best: Tensor, sizes: tuple[float, ...]
    ) -> tuple[Tensor, Shifts]:
        shifts = dict.fromkeys(self._architecture.noise, 0.0)
        for name, size in itertools.product(shifts, sizes):
            origin = shifts[name]
            for step in (size, -size):
                while abs(shifts[name] + step) <= MOST_NOISE_SHIFT:
                    moved = {**shifts, name: shifts[name] + step}
                    densities = self.log_densities(draws, params, moved)
                    if not densities.mean() > best.mean():
                        break
                    best, shifts = densities, moved
                if shifts[name] != origin:
                    break
        return best, shifts

    def _terms(self, call: Call, values: Values) -> Values:
        with unvalidated():
            bind = Bind(self._target.latents.constrain(values["point"]), call, strict=False)
            trace = poutine.trace(bind(self._model)).get_trace(*call.args, **call.kwargs)
            return {"terms": held_out_terms(trace)}


def trimmed(gains: Tensor) -> Tensor:
    """The rows' gains without the largest few, so that outliers alone cannot decide a choice."""
    count = min(OUTLIERS, int(MOST_OUTLIER_SHARE * len(gains)))
    return gains.sort().values[: len(gains) - count]


def is_clearly_better(densities: Tensor, default: Tensor) -> bool:
    """`is_better`, by more than a standard error."""
    return is_measurable(trimmed(densities - default)) or bool(default.isinf().any())


def is_better(densities: Tensor, default: Tensor) -> bool:
    """Whether to leave a default for the choice that gives `densities`."""
    return bool(trimmed(densities - default).mean() > 0 or default.isinf().any())
