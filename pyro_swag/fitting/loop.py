"""A Gaussian that the user's own loss and optimiser train, and the average of its iterates.

Its mean, scale and factor are ordinary parameters, and nothing but the optimiser writes to them.
A regression of the gradients can sharpen their average, but only where the iterates bear it out.
So it is ignored wherever the gradients seen here are not those that the optimiser follows, as on
one of several replicas.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from ..core.errors import StateError
from ..core.gaussian import LowRankGaussian, noise_like
from ..core.layout import FlatLayout
from ..core.linalg import converted, precise
from ..core.memory import check_memory
from ..core.moments import RunningMoments
from .options import FitOptions
from .regression import MOST_LATENTS, GradientLog, checked, regress
from .report import FitReport
from .result import Result

#: Iterates are summed in stretches whose ends lie this factor apart, from this share of a run on.
_GROWTH, _EARLIEST = 1.2, 0.3
#: Fewer steps than this cannot tell a trend from an optimiser's momentum.
_FEWEST_STEPS = 16
#: The end of a trend lies √3 of its sds from its mean. So while a trend explains less than this
#: share of the iterates' variance, their average is nearer to that end than a single iterate is.
_TREND_SHARE = 1 / 4
#: Iterates on a trend may yet go this many times as far as they have come.
_FURTHER = 3.0
#: Beyond that, the regression's mean may lie this many sds from theirs, and its conditional sds may
#: differ by this logarithm. Both are root mean squares.
_MEAN_TOLERANCE, _WIDTH_TOLERANCE = 0.1, 0.5
#: After a steep start, Adam narrows a width ever more slowly. One whose logarithm fell by this much
#: has any way yet to go.
_NARROWING = 0.1
#: Snapshots taken while the run doubles in length. The guide reports the last two doublings.
_SNAPSHOTS = 16
#: A factor of zero is a saddle, which noisy steps are slow to leave. So it starts
#: with orthogonal columns of this length, in units of the scale.
_FIRST_STRETCH = 2.0
#: The columns share this multiple of the learning rate, because each adds its noise to a variance.
_FACTOR_RATE = 4.0


@dataclass(frozen=True)
class Stretch:
    """Consecutive iterates: their mean, and for its first entries their scatter about it.

    Attributes:
        squares: The sum of squared deviations.
        with_time: The sum of deviations times those of the step number.
    """

    count: int
    mean: Tensor
    squares: Tensor
    with_time: Tensor

    def __add__(self, later: "Stretch") -> "Stretch":
        count = self.count + later.count
        gap, weight = later.mean - self.mean, self.count * later.count / count
        tracked = gap[: len(self.squares)]
        return Stretch(
            count,
            self.mean.add(gap, alpha=later.count / count),
            (self.squares + later.squares).addcmul_(tracked, tracked, value=weight),
            (self.with_time + later.with_time).add_(tracked, alpha=weight * count / 2),
        )

    @property
    def travel(self) -> Tensor:
        """How far the least-squares line moves over the stretch."""
        return 12 * self.with_time / max(self.count**2 - 1, 1)

    def trend_share(self, weights: Tensor) -> float:
        """The share of the weighted variance that the line explains; all, if nothing moved."""
        explained = weights @ (self.travel * self.with_time) / self.count
        return (explained / (weights @ self.squares)).nan_to_num(1).item()


class Loop:
    """The parameters of a guide under stock SVI, and what their iterates have shown.

    Attributes:
        parameters: What the optimiser moves. They are only ever changed in place.
        base: The Gaussian of an earlier fit, if the loop refines one. The parameters are then in
            its units, so that one learning rate suits coefficients of any size.
        stretches: The sums of the iterates, by the first step of each.
        snapshots: Of the mean, since the last doubling of the steps but one, and since the last.
    """

    def __init__(self, layout: FlatLayout, like: Tensor, options: FitOptions) -> None:
        self.layout, self.rank, self.sketch = layout, options.rank, options.sketch
        size, rank = layout.size, min(options.rank, layout.size)
        what = f"Training rank {options.rank:,} over {size:,} latents"
        check_memory(16 * (rank + 2) * like.nbytes, like.device, what, "Lower the rank.")
        shapes = {"loc": (size,), "scale": (size,), "cov_factor": (size, rank)}
        self.parameters = {name: nn.Parameter(like.new_zeros(s)) for name, s in shapes.items()}
        self.base: LowRankGaussian | None = None
        self._gain = _FACTOR_RATE / (rank + 1)
        self.forget()

    @torch.no_grad()
    def restart(self, start: Tensor | LowRankGaussian, init_scale: float = 1.0) -> None:
        """Begin at this mean and width, or refine this Gaussian."""
        loc, scale, factor = self.parameters.values()
        self.base = start if isinstance(start, LowRankGaussian) else None
        loc.copy_(start) if isinstance(start, Tensor) else loc.zero_()
        seeded = torch.Generator("cpu").manual_seed(0)  # Replicas start alike.
        columns = torch.linalg.qr(noise_like(factor, *factor.shape, generator=seeded)).Q
        columns *= 0.01 if self.base else _FIRST_STRETCH
        factor.copy_(columns / self._gain)
        width = (1 + columns.square().sum(1)).rsqrt() * (1 if self.base else init_scale)
        scale.copy_(width + torch.log(-torch.expm1(-width)))
        self.forget()

    def forget(self) -> None:
        """Start the history afresh, from where the parameters now are."""
        self.steps = 0
        self.stretches: dict[int, Stretch] = {}
        self.gradients = GradientLog() if self.layout.size <= MOST_LATENTS else None
        self.snapshots = [self._no_snapshots(), self._no_snapshots()]
        self._last = self._position()

    def notice_step(self) -> None:
        """Add the present iterate, if the optimiser has moved it. Only the values can tell."""
        if torch.jit.is_tracing() or torch.equal(position := self._position(), self._last):
            return
        with torch.inference_mode(False), torch.no_grad():
            self._last = position
            self.add_iterate()

    def add_iterate(self) -> None:
        self.steps += 1
        steps, last = self.steps, max(self.stretches, default=-_FEWEST_STEPS)
        zeros = self._last.new_zeros(3 * self.layout.size)
        iterate = Stretch(1, self._last, zeros, zeros)
        if steps < max(_GROWTH * last, last + _FEWEST_STEPS):
            self.stretches[last] += iterate
        else:
            kept = {first: s for first, s in self.stretches.items() if first >= _EARLIEST * steps}
            self.stretches = {**kept, steps: iterate}
        last_doubling = 1 << (steps.bit_length() - 1)
        if steps % max(1, last_doubling // _SNAPSHOTS) == 0:
            loc = self._last[: self.layout.size]
            mean = self.base.colour(loc) if self.base else loc
            for moments in self.snapshots:
                moments.update([*self.layout.unflatten(mean).values()])
        if steps == last_doubling >= 2 * _SNAPSHOTS:
            self.snapshots = [self.snapshots[1], self._no_snapshots()]

    def listen(
        self,
        groups: "Groups | None",
        is_compiled: bool,
        draws: Tensor,
        of_draws: Tensor,
        of_density: Tensor,
    ) -> None:
        """Take note of a loss's gradients at some draws and at their density.

        An ELBO weighs the model's loss at a draw as it weighs the draw's density, whether for
        particles, for the size of the data or for mixed precision. So the ratio of their gradients
        is free of that weight.
        """
        if is_compiled:  # Then the guide's own code runs only once.
            self.notice_step()
        if self.gradients is not None:
            draws = draws.reshape(-1, self.layout.size)
            weights = of_density.reshape(len(draws), -1)
            weights = weights[:, groups.index] if groups else weights
            self.gradients.add(draws, of_draws.reshape(draws.shape) / weights)

    def distribution(self, values: Sequence[Tensor], groups: "Groups | None") -> "_Trained":
        """The Gaussian of these `values` of the parameters, as the loss is to see it."""
        return _Trained(self, *self._parts(*values), groups, groups.shape if groups else ())

    @torch.no_grad()
    def result(self) -> Result:
        """The best Gaussian that the steps so far give."""
        size = self.layout.size
        _, raw_scale, spread = self._last[: 3 * size].chunk(3)
        # The weights measure the mean in conditional sds, and the widths by their logarithms.
        inverse, zeros = softplus(raw_scale).reciprocal(), torch.zeros_like(spread)
        of_mean = torch.cat([inverse, zeros, zeros]).square()
        of_width = torch.cat([zeros, raw_scale.sigmoid() * inverse, 0.5 / (1 + spread)]).square()
        windows = [*accumulate(reversed(self.stretches.values()), lambda later, s: s + later)]
        centre, width = (self._settled(windows, weights) for weights in (of_mean, of_width))
        gaussian = self._gaussian(torch.cat([centre.mean[:size], width.mean[size:]]))
        is_settled = min(centre.count, width.count) >= max(self.steps / 3, 4 * _FEWEST_STEPS)
        # A factor can creep too slowly to show a trend, so only the regression vouches for it.
        is_converged = is_settled and size == 1
        if sharper := windows and self._sharpened(gaussian, windows, of_mean):
            gaussian, is_converged = sharper[0], sharper[1] or is_converged
        moments = self.snapshots[0]
        report = FitReport(
            is_converged,
            calibration="dense" if is_converged else "none",
            num_snapshots=moments.count,
            steps=self.steps,
            recipe="svi",
        )
        return Result(moments, gaussian.to(self._last), report)

    def follow(self, like: Tensor) -> None:
        """Move to the device and dtype of `like`, in place so that an optimiser still holds on."""
        self.notice_step()
        self.parameters.update(nn.ParameterDict(self.parameters).to(like.device, like.dtype))
        self.load(self.state())

    def state(self) -> dict[str, Any]:
        return {
            "parameters": {name: tensor.detach() for name, tensor in self.parameters.items()},
            "base": self.base and self.base.state(),
            "steps": self.steps,
            "stretches": [[first, dict(vars(s))] for first, s in self.stretches.items()],
            "gradients": self.gradients.state() if self.gradients else [],
            "snapshots": [moments.state() for moments in self.snapshots],
        }

    @torch.no_grad()
    def load(self, state: dict[str, Any]) -> None:
        """Take over a state in place, so that an optimiser which holds the parameters goes on."""
        like = self.parameters["loc"].detach()
        for name, parameter in self.parameters.items():
            parameter.copy_(checked(state["parameters"][name], like, *parameter.shape))
        self.forget()
        self.base = state["base"] and LowRankGaussian.from_state(state["base"]).to(like)
        self.steps = int(state["steps"])
        tracked = 3 * len(like)
        lengths = {"mean": len(self._last), "squares": tracked, "with_time": tracked}
        for first, saved in state["stretches"]:
            sums = {key: checked(saved[key], like, length) for key, length in lengths.items()}
            self.stretches[int(first)] = Stretch(int(saved["count"]), **sums)
        self.gradients = self.gradients and GradientLog.from_state(state["gradients"], like)
        self.snapshots = [RunningMoments.from_state(saved) for saved in state["snapshots"]]

    def upgraded(self, old: dict[str, Any]) -> dict[str, Any]:
        """The state of a loop in format 2, which had no factor and averaged no parameters."""
        self.restart(old["parameters"]["iterate"])
        state, steps = self.state(), old["steps"][0]
        state["parameters"]["scale"] = old["parameters"]["unconstrained_scale"]
        blocks = [block for block in old["blocks"] if block["covariance"].dim() == 2]
        ends = accumulate(block["count"] for block in blocks)  # The newest came first.
        seen = sum(block["count"] for block in blocks) * 3 // 2
        gradients = [[seen - end, block] for end, block in zip(ends, blocks, strict=True)]
        return {**state, "steps": steps, "gradients": gradients, "snapshots": old["snapshots"]}

    @torch.inference_mode(False)
    @torch.no_grad()
    def _position(self) -> Tensor:
        """The parameters as one vector, with the variance that the factor adds to each latent."""
        loc, scale, factor = self.parameters.values()
        spread = torch.linalg.vecdot(factor, factor).mul_(self._gain**2)
        return torch.cat([loc, scale, spread, factor.flatten()])

    def _parts(self, loc: Tensor, scale: Tensor, factor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean m, the scale s and the factor W of N(m, diag(s) (I + WWᵀ) diag(s))."""
        scale, factor = softplus(scale), factor * self._gain
        if self.base is None:
            return loc, scale, factor
        unit, directions, stretch = (converted(part, loc) for part in self.base.axes)
        fitted = directions.T * (stretch.square() - 1).clamp_min(0).sqrt()
        rank = max(fitted.shape[1], factor.shape[1])
        fitted, factor = (pad(part, (0, rank - part.shape[1])) for part in (fitted, factor))
        return self.base.colour(loc), unit * scale, fitted + factor

    def _gaussian(self, position: Tensor) -> LowRankGaussian:
        """Of an average position. What averaging took from the factor goes to the diagonal."""
        size = self.layout.size
        loc, scale, spread, factor = precise(position).split(
            [size] * 3 + [len(position) - 3 * size]
        )
        factor = factor.view(size, -1)
        lost = (spread - factor.square().sum(1) * self._gain**2).clamp_min(0)
        mean, scale, factor = self._parts(loc.clone(), scale, factor)
        return LowRankGaussian(mean, factor.T * scale, scale.square() * (1 + lost))

    def _settled(self, windows: list[Stretch], weights: Tensor) -> Stretch:
        """The longest window without a trend. On its way, an optimiser's last iterate is best."""
        for window in reversed(windows):
            if window.count >= _FEWEST_STEPS and window.trend_share(weights) < _TREND_SHARE:
                return window
        return Stretch(1, self._last, weights, weights)

    def _sharpened(
        self, averaged: LowRankGaussian, windows: list[Stretch], of_mean: Tensor
    ) -> tuple[LowRankGaussian, bool] | None:
        """The regression's Gaussian and whether it is sure, if the iterates bear it out."""
        moments = self.gradients and self.gradients.moments()
        if not moments or not (regression := regress(moments, averaged)):
            return None
        found, size, run = regression.gaussian, self.layout.size, windows[-1]
        shift = found.whiten(moments.mean[:size])
        further = precise(run.travel[:size]) * (_FURTHER * run.trend_share(of_mean))
        further = self.base.offsets(further) if self.base else further
        spread = _rms((found.curvature * moments.covariance.diagonal()[:size]).sqrt())
        noise = 2 * max(spread, 1) / math.sqrt(run.count)  # Two standard errors of the draws' mean.
        slack = _rms(found.whiten(found.loc + further)) + noise
        ends = next(iter(self.stretches.values())), windows[min(1, len(windows) - 1)]
        early, late = (self._gaussian(end.mean).curvature.log() / 2 for end in ends)
        narrower, narrowed = found.curvature.log() / 2 - late, late - early
        is_on_its_way = narrower.mean() > 0 and narrowed.mean() > _NARROWING
        is_near = _rms(narrower) < _WIDTH_TOLERANCE + _FURTHER * _rms(narrowed)
        if not (_rms(shift) < _MEAN_TOLERANCE + slack and (is_near or is_on_its_way)):
            return None
        if regression.is_trusted and shift.abs().max() < regression.reach:
            return found, True
        return found.centred_at(averaged.loc), False

    def _no_snapshots(self) -> RunningMoments:
        return RunningMoments(self.layout, self.rank, sketch=self.sketch)


def _rms(values: Tensor) -> float:
    return values.square().mean().sqrt().item()


@dataclass(frozen=True)
class Groups:
    """The plates that hold every latent: their joint `shape`, and each coordinate's `index`."""

    plates: Sequence[str]
    shape: tuple[int, ...]
    index: Tensor


class _Trained(TorchDistribution):
    """N(mean, diag(scale) (I + factor factorᵀ) diag(scale)), as a loss sees it.

    With `groups`, a draw is still one vector, but its density is shared among the plates' entries.
    `RenyiELBO` weighs those apart, and would count a joint density once for each.
    """

    arg_constraints: dict[str, Any] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self,
        loop: Loop,
        mean: Tensor,
        scale: Tensor,
        factor: Tensor,
        groups: Groups | None,
        batch_shape: Sequence[int],
    ) -> None:
        self.loop, self.loc, self.scale, self.factor, self.groups = (
            loop,
            mean,
            scale,
            factor,
            groups,
        )
        self._drawn: tuple[Any, Any] = None, None
        super().__init__(torch.Size(batch_shape), mean.shape, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "_Trained":
        return _Trained(self.loop, self.loc, self.scale, self.factor, self.groups, batch_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shared = len(self.groups.shape) if self.groups else 0
        shape = *sample_shape, *self.batch_shape[: len(self.batch_shape) - shared], *[1] * shared
        size, rank = self.factor.shape
        with torch.autocast(self.loc.device.type, enabled=False):
            noise, mixing = (self.loc.new_empty(*shape, n).normal_() for n in (size, rank))
            unit = noise + mixing @ self.factor.T
            density = self._density(unit)
        listen = partial(self.loop.listen, self.groups, torch.jit.is_tracing())
        self._drawn = _Overheard.apply(self.loc.addcmul(self.scale, unit), density, listen)
        return self._drawn[0]

    def log_prob(self, value: Tensor) -> Tensor:
        if value is self._drawn[0]:
            return self._drawn[1]
        return self._density((value - self.loc) / self.scale)

    def _density(self, unit: Tensor) -> Tensor:
        """The log density at mean + scale × unit, by Woodbury's identity, in float64."""
        factor, exact = precise(self.factor), precise(unit)
        identity = torch.eye(factor.shape[1], dtype=factor.dtype, device=factor.device)
        root = torch.linalg.cholesky_ex(torch.addmm(identity, factor.T, factor)).L
        rows = exact.reshape(-1, len(factor))
        pulls = torch.linalg.solve_triangular(root.T, rows @ factor, upper=True, left=False)
        distance = (rows * rows).sum(1) - (pulls * pulls).sum(1)
        joint = (distance / -2 - root.diagonal().log().sum()).reshape(unit.shape[:-1])
        own = -math.log(2 * math.pi) / 2 - self.scale.log()
        if self.groups is None:
            return converted(joint, unit) + own.sum()
        variances = 1 + self.factor.square().sum(1)
        marginal = (unit.square() / variances + variances.log()) / -2
        rest = converted(joint, unit)[..., None] - marginal.sum(-1, keepdim=True)
        shape, index = self.groups.shape, self.groups.index
        shares = unit.new_zeros(*unit.shape[:-1], math.prod(shape))
        shares = shares.index_add(-1, index, own + marginal + rest / len(index))
        return shares.reshape(*unit.shape[: -1 - len(shape)], *shape)


class _Overheard(torch.autograd.Function):
    """The identity on draws and their density, which shows their gradients to `Loop.listen`."""

    @staticmethod
    def forward(ctx: Any, draws: Tensor, density: Tensor, listen: Any) -> tuple:
        ctx.listen, ctx.draws = listen, draws.detach()
        return draws.clone(), density.clone()

    @staticmethod
    def backward(ctx: Any, of_draws: Tensor, of_density: Tensor) -> tuple:
        ctx.listen(ctx.draws, of_draws.detach(), of_density.detach())
        return of_draws, of_density, None
