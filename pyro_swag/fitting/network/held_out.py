"""Scoring a network's Gaussians on rows that its training has not seen."""

import math
from collections.abc import Mapping
from functools import partial

import torch
from pyro import poutine
from torch import Tensor

from ...core.errors import SWAGError
from ...core.gaussian import LowRankGaussian
from ...core.noise import spawn_generator
from ...core.scale_search import is_measurable
from ...core.validation import unvalidated
from ...models.architecture import Architecture
from ...models.calls import Call
from ...models.log_joint import Bind
from ...models.observations import held_out_terms
from ...models.serving import Serving
from ...models.target import Target
from ...models.vectorize import DrawMapper, Values
from ...settings import network as settings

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
            DrawMapper(partial(self._terms, call), example, settings.SCORING_BYTES)
            for call in calls
        ]
        if not sum(len(mapper.example["terms"]) for mapper in self._mappers):
            raise SWAGError(
                "The validation data have no observations to score. Pass the targets too, as in "
                "validation=(x, y)."
            )

    def draws(self, gaussian: LowRankGaussian) -> Tensor:
        """Mirrored pairs of weights. Latents outside the network stay at their means."""
        half = gaussian.draw(
            settings.SCORING_DRAWS // 2, torch.Generator("cpu").manual_seed(self._seed)
        )
        for place in self._architecture.outside.values():
            half[:, place] = gaussian.loc[place]
        return torch.cat([half, 2 * gaussian.loc - half])

    def log_densities(self, draws: Tensor, params: Tensor, shifts: Shifts) -> Tensor:
        """One for each observation, under the equal mixture of `draws`."""
        size = self._target.size
        offsets = noise_offsets(self._architecture, shifts)
        with self._target.using(params + offsets[size:]):
            parts = [
                mapper(len(draws), lambda rows: {"point": draws[rows] + offsets[:size]})["terms"]
                for mapper in self._mappers
            ]
        terms = torch.cat(parts, dim=1).cpu().double().nan_to_num(-math.inf, neginf=-math.inf)
        return terms.logsumexp(0) - math.log(len(draws))

    def with_best_noise(self, draws: Tensor, params: Tensor) -> tuple[Tensor, Shifts]:
        """The log densities once each noise scale has moved as far as the rows ask, and the moves.

        Training fits a noise scale to the training residuals, which are too small where the
        network overfits and too large under dropout.
        """
        shifts = dict.fromkeys(self._architecture.noise, 0.0)
        best = unshifted = self.log_densities(draws, params, shifts)
        for name in shifts:
            for size in settings.NOISE_STEPS:
                origin = shifts[name]
                for step in (size, -size):
                    while abs(shifts[name] + step) <= settings.MOST_NOISE_SHIFT:
                        moved = {**shifts, name: shifts[name] + step}
                        densities = self.log_densities(draws, params, moved)
                        if not densities.mean() > best.mean():
                            break
                        best, shifts = densities, moved
                    if shifts[name] != origin:
                        break
        is_real = is_measurable(trimmed(best - unshifted)) or unshifted.isinf().any()
        return (best, shifts) if is_real else (unshifted, {})

    def _terms(self, call: Call, values: Values) -> Values:
        with unvalidated():
            bind = Bind(self._target.latents.constrain(values["point"]), call, strict=False)
            trace = poutine.trace(bind(self._model)).get_trace(*call.args, **call.kwargs)
            return {"terms": held_out_terms(trace)}


def trimmed(gains: Tensor) -> Tensor:
    """The rows' gains without the largest few, so that outliers alone cannot decide a choice."""
    count = min(settings.OUTLIERS, int(settings.MOST_OUTLIER_SHARE * len(gains)))
    return gains.sort().values[: len(gains) - count]


def is_better(densities: Tensor, default: Tensor) -> bool:
    """Whether to leave a default for the choice that gives `densities`."""
    return bool(trimmed(densities - default).mean() > 0 or default.isinf().any())


def noise_offsets(architecture: Architecture, shifts: Shifts) -> Tensor:
    """The shifts as one flat vector, over the latents and then the parameters."""
    offsets = torch.zeros_like(architecture.sizes)
    for name, shift in shifts.items():
        offsets[architecture.noise[name]] = shift
    return offsets
