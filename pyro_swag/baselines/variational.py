"""Fitting a variational family with torch's Adam, from a Gaussian or from trained weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions import Normal
from pyro.infer import Trace_ELBO, TraceEnum_ELBO, autoguide
from torch import Generator, Tensor

from ..core.errors import DivergenceError, warn
from ..core.gaussian import LowRankGaussian
from ..core.linalg import precise
from ..core.randomness import draw_seed, noise_like, seeded
from ..core.validation import unvalidated
from ..fitting.calibration import params_scale
from ..fitting.monitor import Monitor
from ..models.calls import Call
from ..models.log_joint import Bind
from ..models.params import live_params
from ..models.target import Target

#: A fit has converged when it stands to gain less than these nats, and these for each latent.
#: A mean that is off by 0.1 sd, or an sd that is off by 7%, costs 0.005.
_TOLERANCE, _TOLERANCE_PER_LATENT = 0.02, 0.005
#: Each cycle is twice as long as the last, so that a small gain shows that more would not help.
_CYCLES = 5
#: Antithetic pairs of draws in a step. On a small model, sixteen points cost little more than one.
_PAIRS = 8
#: The draws, or pairs of them, on which a cycle's gain is measured.
_APPRAISALS = 64


@dataclass(frozen=True)
class Training:
    """The `steps` and the first rate `lr` that the user asked for, if any."""

    name: str
    steps: int | None
    lr: float | None
    monitor: Monitor

    def run(
        self,
        tensors: Sequence[Tensor],
        loss: Callable[[], Tensor],
        appraise: Callable[[], Tensor],
        size: int,
        *,
        first_cycle: int,
        rate: float,
        eps: float = 1e-8,
    ) -> bool:
        """Run Adam in cycles until one gains nothing. Returns whether one did, or else warns.

        Args:
            appraise: Gives several estimates of the loss, always from the same noise.
            size: The number of latents and parameters.
        """

        def cycle(count: int, lr: float) -> float:
            """The nats that it surely gained, with a rate that falls to zero."""
            before, adam = appraise(), torch.optim.Adam(tensors, lr, (0.8, 0.99), eps)
            self.monitor.begin(self.name, count)
            for step in range(count):
                adam.param_groups[0]["lr"] = lr * (1 - step / count)
                with torch.enable_grad():
                    value = loss()
                if not value.isfinite():
                    raise DivergenceError(f"{self.name} diverged at step {step}. Lower lr.")
                value.backward(inputs=list(tensors))
                adam.step()
                adam.zero_grad()
                self.monitor.advance()
            gains = before - appraise()
            gains = gains[gains.isfinite()]
            return (gains.mean() - 2 * gains.std() / len(gains) ** 0.5).nan_to_num(math.inf).item()

        tolerance, taken = _TOLERANCE + _TOLERANCE_PER_LATENT * size, 0
        for count in [self.steps] if self.steps else [first_cycle << n for n in range(_CYCLES)]:
            gain, taken = cycle(count, self.lr or rate), taken + count
            if gain < tolerance:
                break
        if self.steps or self.lr:  # Too few or too small steps gain little too, so try the usual.
            reached = [tensor.detach().clone() for tensor in tensors]
            gain = cycle(first_cycle, rate)
            for tensor, value in zip(tensors, reached, strict=True):
                tensor.data.copy_(value)
        if gain >= tolerance:
            warn(
                f"{self.name} has not converged in {taken:,} steps: its ELBO could still rise by "
                f"{gain:.2g} nats or more. Raise steps, or try another lr."
            )
        return gain < tolerance


@torch.no_grad()
def best_of_rank(
    target: Target,
    calibrated: LowRankGaussian,
    params: Tensor,
    rank: int,
    generator: Generator,
    training: Training,
) -> tuple[LowRankGaussian, Tensor, bool]:
    """The Gaussian of that rank with the highest ELBO, the model's parameters, and convergence.

    The `calibrated` Gaussian sets the units of every step. The ELBO against it is known exactly,
    so draws estimate only how far the posterior differs from it.
    """
    size, params = target.size, precise(params)
    calibrated = calibrated.to(params)
    first_scale, first_rows = _nearest_of_rank(calibrated, rank, generator)
    units = params_scale(target, calibrated.loc, params, generator)
    mean, log_scale, shift = (params.new_zeros(count) for count in (size, size, len(params)))
    whitened_rows = calibrated.whiten(calibrated.loc + first_rows)
    curvature = calibrated.curvature

    def current() -> tuple[Tensor, Tensor, Tensor, Tensor]:
        scale, rows = first_scale * log_scale.exp(), calibrated.offsets(whitened_rows)
        return calibrated.colour(mean), scale, rows, params + units * shift

    def losses(noise: Tensor) -> Tensor:
        """Minus the ELBO from each pair of draws. It is infinite where the model fails."""
        loc, scale, rows, own = current()
        offsets = noise[:, :size] * scale + noise[:, size:] @ rows
        points = loc + torch.cat([offsets, -offsets])
        values, slopes = target.value_and_grad(points.detach(), own.detach())
        both = torch.cat([points, own.expand(len(points), -1)], 1)
        values = values.where(slopes.sum(1).isfinite(), math.inf)
        values = values + ((both - both.detach()) * slopes.nan_to_num(0, 0, 0)).sum(1)
        excess = values - calibrated.whiten(points).square().sum(1) / 2
        known = mean @ mean + scale.square() @ curvature + whitened_rows.square().sum()
        capacitance = scale.new_ones(rank).diag() + (rows / scale) @ (rows / scale).T
        entropy = log_scale.sum() + torch.linalg.cholesky(capacitance).diagonal().log().sum()
        return excess.view(2, -1).mean(0) + known / 2 - entropy

    def loss() -> Tensor:
        found = losses(noise_like(params, _PAIRS, size + rank, generator=generator))
        return found[found.isfinite()].mean()

    fixed = noise_like(params, _APPRAISALS, size + rank, generator=generator)
    tensors = [t.requires_grad_() for t in (mean, log_scale, shift, whitened_rows) if t.numel()]
    # With eps=1, a step is never longer than the natural gradient's, which is right near the end.
    is_converged = training.run(
        tensors, loss, lambda: losses(fixed), size + len(params), first_cycle=100, rate=0.1, eps=1.0
    )
    loc, scale, rows, params = current()
    return LowRankGaussian(loc, rows, scale.square()), params, is_converged


def _nearest_of_rank(
    gaussian: LowRankGaussian, rank: int, generator: Generator
) -> tuple[Tensor, Tensor]:
    """Its conditional widths, and rows for the directions in which those are most too narrow."""
    scale, rows = gaussian.curvature.rsqrt(), gaussian.rows * gaussian.row_scale
    if rank >= len(rows):
        scale = gaussian.cov_diag.sqrt()
    else:
        directions = torch.linalg.svd(rows / scale, full_matrices=False).Vh[:rank] * scale
        precisions = gaussian.whiten(gaussian.loc + directions).square().sum(1, keepdim=True)
        rows = directions * (1 / precisions - 1).clamp_min(0).sqrt()
    # A row of zeros would have no gradient.
    jitter = noise_like(scale, rank, len(scale), generator=generator) * scale / len(scale) ** 0.5
    return scale, torch.nn.functional.pad(rows, (0, 0, 0, rank - len(rows))) + 0.02 * jitter


@unvalidated()
def train_by_svi(guide: Any, target: Target, training: Training) -> bool:
    """Train any guide, and the model's own parameters, in place on Pyro's own ELBO."""
    log_joint, batches = target.log_joint, target.data.stream()
    elbo = TraceEnum_ELBO(1, log_joint.plate_nesting) if log_joint.is_enumerated else Trace_ELBO()
    appraised = [next(batches) for _ in range(_APPRAISALS)]
    first_seed = draw_seed()

    def model(call: Call) -> None:
        # The guide's entropy is not scaled, so the model's density must not be.
        with poutine.scale(scale=1 / log_joint.overall_scale), Bind({}, call, strict=False):
            log_joint.model(*call.args, **call.kwargs)

    def bound_guide(call: Call) -> None:
        # An `AutoMessenger` runs the whole model, observed sites included.
        with poutine.block(hide_types=["observe"]):
            guide(*call.args, **call.kwargs)

    def loss() -> Tensor:
        return elbo.differentiable_loss(model, bound_guide, next(batches))

    @torch.no_grad()
    def appraise() -> Tensor:
        losses = []
        for number, call in enumerate(appraised):
            with seeded(first_seed + number, target.start.device):
                losses.append(elbo.loss(model, bound_guide, call))
        return torch.tensor(losses, dtype=torch.float64, device="cpu")

    with torch.enable_grad():  # Some guides make their parameters at the first call.
        used = live_params(poutine.trace(bound_guide).get_trace(appraised[0]))
    every = [*used.values(), *guide.parameters(), *target.live_params.values()]
    tensors = list({id(tensor): tensor for tensor in every if tensor.requires_grad}.values())
    size = target.size + target.params_size
    return training.run(tensors, loss, appraise, size, first_cycle=500, rate=0.02)


class OffsetSVI:
    """Pyro's Gaussian guide for a network's offsets from `centre`, in `units`.

    The first `size` entries are latents, and the rest are parameters, which get no width.
    """

    def __init__(
        self,
        centre: Tensor,
        units: Tensor,
        size: int,
        rank: int,
        first_scale: float,
        lr: float,
        scale_lr: float,
    ) -> None:
        self._centre, self._units, self._size, self._rank = centre, units, size, rank
        self._params = torch.zeros_like(centre[size:], requires_grad=True)
        origin = torch.zeros_like(centre[:size])
        make = partial(autoguide.AutoLowRankMultivariateNormal, rank=rank)
        self._guide: Any = (make if rank else autoguide.AutoDiagonalNormal)(
            lambda: pyro.sample("offset", Normal(origin, 1.0).to_event(1)),
            init_loc_fn=lambda _: origin,
            init_scale=first_scale,
        )
        with pyro.get_param_store().scope(), torch.no_grad():  # The user's store stays as it is.
            self._guide()
            leaves = dict(self._guide.named_parameters(), params=self._params)
            if rank:  # Each column starts short, and a step changes its length by about the rate.
                leaves["cov_factor"].div_(size)
        rates = {"loc": lr, "cov_factor": lr / math.sqrt(size)}
        groups = [{"params": [t], "lr": rates.get(name, scale_lr)} for name, t in leaves.items()]
        self.optimizer = torch.optim.Adam(groups)

    def step(self, loss: Callable[[Tensor], Tensor]) -> float:
        """One step on minus the ELBO, which it returns. `loss` is minus the log density."""
        with pyro.get_param_store().scope(), torch.enable_grad(), unvalidated():
            posterior = self._guide.get_posterior()
            value = loss(self._point(posterior.rsample())) - posterior.entropy()
            if not value.isfinite():
                raise DivergenceError("SVI diverged. Check the data for NaN, or lower lr.")
            value.backward(inputs=[group["params"][0] for group in self.optimizer.param_groups])
        self.optimizer.step()
        self.optimizer.zero_grad()
        return value.item()

    @torch.no_grad()
    def result(self) -> tuple[LowRankGaussian, Tensor]:
        """The Gaussian over the latents, and the parameters."""
        with pyro.get_param_store().scope():
            size, guide = self._size, self._guide
            mean, sd = self._point(guide.loc), self._units[:size] * guide.scale
            rows = guide.cov_factor.T * sd if self._rank else sd.new_zeros(0, size)
        return LowRankGaussian(mean[:size], rows, sd.square()), mean[size:]

    def _point(self, offset: Tensor) -> Tensor:
        return self._centre + self._units * torch.cat([offset, self._params])
