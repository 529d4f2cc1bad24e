"""Scoring a Pyro network's draws on rows that its training has not seen."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from ..core.errors import SWAGError
from ..core.gaussian import LowRankGaussian
from ..core.validation import unvalidated
from ..models.architecture import Architecture
from ..models.calls import Arguments, Call
from ..models.data import read_data
from ..models.log_joint import Bind
from ..models.observations import held_out_terms
from ..models.serving import Serving, evaluation_mode
from ..models.sites import is_data, sample_sites
from ..models.target import Target
from ..models.vectorize import DrawMapper, Values
from ..networks.tuning import mean_loss

#: Draws that score a Gaussian. They come in mirrored pairs, which cancels most of their noise.
SCORING_DRAWS = 14
#: Draws are scored together in about this much memory. More would only fall out of the cache.
SCORING_BYTES = 32 << 20
#: A noise scale's logarithm moves in these steps, coarse and then fine, and at most this far.
NOISE_STEPS, MOST_NOISE_SHIFT = (0.4, 0.1), 12.0


class HeldOut:
    """Gives each held-out observation's loss, as the fitted guide would predict it.

    Training fits a noise scale to the training residuals, which are too small where the network
    overfits. So the noise scales widen as far as these rows want, and never narrow.

    Attributes:
        shift: What the last call of `losses` added to the flat latents and parameters for that.
    """

    def __init__(
        self,
        target: Target,
        serving: Serving | None,
        architecture: Architecture,
        calls: Sequence[Call],
        seed: int,
    ) -> None:
        self._target, self._architecture, self._seed = target, architecture, seed
        self.serving = serving
        self._mappers = [
            DrawMapper(partial(self._terms, call), {"point": target.start}, SCORING_BYTES)
            for call in calls
        ]
        self._amounts = dict.fromkeys(architecture.noise, 0.0)
        self._directions = {n: s * architecture.mask([n]) for n, s in architecture.noise.items()}

    @property
    def shift(self) -> Tensor:
        parts = (amount * self._directions[name] for name, amount in self._amounts.items())
        return sum(parts, torch.zeros_like(self._architecture.units))

    def draws(self, gaussian: LowRankGaussian) -> Tensor:
        """Mirrored pairs of weights. Latents outside the network stay at their means."""
        half = gaussian.draw(SCORING_DRAWS // 2, torch.Generator("cpu").manual_seed(self._seed))
        is_outside = self._architecture.mask(self._architecture.outside)[: len(gaussian.loc)] > 0
        half = gaussian.loc.where(is_outside, half)
        return torch.cat([half, 2 * gaussian.loc - half])

    def score(self, gaussian: LowRankGaussian, params: Tensor) -> float:
        """The mean log density of an observation."""
        return -mean_loss(self.losses(self.draws(gaussian), params))

    def losses(
        self, draws: Tensor, params: Tensor, shares: Sequence[float] | None = None
    ) -> Tensor:
        """One for each observation, under the mixture of `draws`, and with the best noise."""
        log_shares = torch.tensor(shares or [1 / len(draws)] * len(draws), device="cpu").log()
        tried: dict[tuple[float, ...], Tensor] = {}

        def at(amounts: dict[str, float]) -> Tensor:
            self._amounts = amounts
            if (key := tuple(round(amount, 3) for amount in amounts.values())) not in tried:
                tried[key] = -(self._densities(draws, params) + log_shares[:, None]).logsumexp(0)
            return tried[key]

        # Each search starts where the last one ended, which is seldom far off.
        best = self._amounts
        for name in self._directions:
            for step in (sign * size for size in NOISE_STEPS for sign in (1, -1)):
                while True:
                    moved = {**best, name: min(max(best[name] + step, 0.0), MOST_NOISE_SHIFT)}
                    if not mean_loss(at(moved)) < mean_loss(at(best)):
                        break
                    best = moved
        return at(best)

    def _densities(self, draws: Tensor, params: Tensor) -> Tensor:
        shift, size = self.shift, self._target.size
        with self._target.using(params + shift[size:]):
            parts = [
                mapper(len(draws), lambda rows: {"point": draws[rows] + shift[:size]})["terms"]
                for mapper in self._mappers
            ]
        return torch.cat(parts, dim=1).cpu().double().nan_to_num(-math.inf, neginf=-math.inf)

    def _terms(self, call: Call, values: Values) -> Values:
        model = self.serving.wrap(self._target.model) if self.serving else self._target.model
        with unvalidated():
            bind = Bind(self._target.latents.constrain(values["point"]), call, strict=False)
            trace = poutine.trace(bind(model)).get_trace(*call.args, **call.kwargs)
            return {"terms": held_out_terms(trace)}


def validation_calls(target: Target, validation: Any) -> list[Call]:
    """The user's validation data, as calls of the model."""
    args = validation if isinstance(validation, tuple) else (validation,)
    arguments = Arguments(target.model, args, {}, target.visible.schema)
    if not (isinstance(validation, tuple) or arguments.is_loader):
        raise SWAGError(
            "validation must be a tuple of the model's arguments, such as (x, y), or a loader of "
            f"them, and not a {type(validation).__name__}."
        )
    with evaluation_mode(target.model), torch.no_grad():
        trace = target.trace(target.start, target.params, arguments.first())
        if not any(map(is_data, sample_sites(trace))):
            raise SWAGError(
                "The validation data have no observations to score. Pass the targets too, as in "
                "validation=(x, y), to a model that observes them with pyro.sample."
            )
        return list(read_data(target.log_joint, arguments).covering())
