"""Scoring a Pyro network's draws on rows that its training has not seen."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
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
from ..networks.tuning import beats, mean_loss

#: Draws that score a Gaussian. They come in mirrored pairs, which cancels most of their noise.
SCORING_DRAWS = 12
#: Draws are scored together if this many fit in this much memory, which is about a cache's.
FEWEST_TOGETHER, SCORING_BYTES = 4, 32 << 20
#: The logarithm of a noise scale or a temperature is found to within this step, in these ranges.
FINEST_STEP, NOISE_RANGE, TEMPERATURE_RANGE = 0.08, (0.0, 12.0), (-1.0, 3.0)


class HeldOut:
    """Gives each held-out observation's loss, as the fitted guide would predict it.

    A network that overfits is too sure of itself. So its noise scales widen as far as these rows
    want, and never narrow. For labels, the last layer is divided by a temperature instead.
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
        programs, example = (partial(self._terms, call) for call in calls), {"point": target.start}
        self._mappers = [DrawMapper(program, example, SCORING_BYTES) for program in programs]
        for mapper in self._mappers:
            if mapper.chunk < FEWEST_TOGETHER:
                mapper.fallback = "a loop is quicker"
        self._noise = [sign * architecture.mask([n]) for n, sign in architecture.noise.items()]
        self._logits = architecture.mask(architecture.logits)
        self._ranges = [NOISE_RANGE] * len(self._noise)
        self._ranges.append(TEMPERATURE_RANGE if architecture.logits else (0.0, 0.0))
        self._logarithms = (0.0,) * len(self._ranges)

    @property
    def log_temperature(self) -> float:
        return self._logarithms[-1]

    def adjustment(self) -> tuple[Tensor, Tensor]:
        """The factors and shifts, on the flat latents and parameters, that were last chosen."""
        *noise, temperature = self._logarithms
        shifts = map(torch.mul, self._noise, noise)
        return (-temperature * self._logits).exp(), sum(shifts, torch.zeros_like(self._logits))

    def draws(self, gaussian: LowRankGaussian) -> Tensor:
        """Mirrored pairs of weights. Latents outside the network stay at their means."""
        half = gaussian.draw(SCORING_DRAWS // 2, torch.Generator("cpu").manual_seed(self._seed))
        is_outside = self._architecture.mask(self._architecture.outside)[: len(gaussian.loc)] > 0
        half = gaussian.loc.where(is_outside, half)
        return torch.cat([half, 2 * gaussian.loc - half])

    def score(self, gaussian: LowRankGaussian, params: Tensor) -> float:
        """The mean log density of an observation."""
        return -mean_loss(self.losses(self.draws(gaussian), params)(None))

    def losses(self, draws: Tensor, params: Tensor) -> Callable[[Sequence[float] | None], Tensor]:
        """From the draws' shares, or None, to each observation's loss under the best adjustment."""

        @cache
        def densities(logarithms: tuple[float, ...]) -> Tensor:
            self._logarithms = logarithms
            return self._densities(draws, params)

        def under(shares: Sequence[float] | None) -> Tensor:
            weights = torch.tensor(shares or [1 / len(draws)] * len(draws), device="cpu")

            def at(logarithms: tuple[float, ...]) -> Tensor:
                return -(densities(logarithms) + weights.log()[:, None]).logsumexp(0)

            # Each trial runs the network, so the search starts where the last one ended.
            best = self._logarithms
            for place, (low, high) in enumerate(self._ranges):
                step = FINEST_STEP
                while step >= FINEST_STEP:
                    values = (round(min(max(best[place] + s, low), high), 2) for s in (step, -step))
                    trials = ((*best[:place], value, *best[place + 1 :]) for value in values)
                    better = next((t for t in trials if beats(at(t), at(best), 0)), None)
                    best, step = (better, 2 * step) if better else (best, step / 2)
            found, self._logarithms = at(best), best
            return found

        return under

    def _densities(self, draws: Tensor, params: Tensor) -> Tensor:
        (factor, shift), size = self.adjustment(), self._target.size
        points = torch.addcmul(shift[:size], draws, factor[:size])
        with self._target.using(torch.addcmul(shift[size:], params, factor[size:])):
            found = (each(len(draws), lambda at: {"point": points[at]}) for each in self._mappers)
            parts = [values["terms"] for values in found]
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
