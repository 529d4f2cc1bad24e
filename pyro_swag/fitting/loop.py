"""A Gaussian that the user's own loss and optimiser train, and the average of its iterates.

The mean, the marginal sds and a factor W are ordinary parameters, which nothing but the optimiser
writes to. The correlations are those of I + WWᵀ. A regression of the gradients can sharpen the
average, but only if the optimiser followed those gradients and its iterates bear it out.
"""

import math
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from pyro.distributions import TorchDistribution, constraints
from pyro.distributions.transforms import SoftplusTransform
from torch import Tensor, distributed, nn
from torch.nn.functional import pad, softplus

from ..core.files import checked
from ..core.gaussian import LowRankGaussian
from ..core.layout import FlatLayout
from ..core.linalg import converted, precise
from ..core.memory import check_memory
from ..core.moments import RunningMoments
from ..core.randomness import noise_like
from .options import FitOptions
from .regression import History, Moments, regress
from .report import FitReport
from .result import Result

#: The most latents for which gradients are kept. Their moments then take about 100 MiB.
MOST_LATENTS = 1200
#: Fewer steps than this cannot tell a trend from an optimiser's momentum.
_FEWEST_STEPS = 16
#: Iterates are averaged only where a line explains less than this share of their variance. It
#: explains 0.4 of a random walk's, as among a network's equivalent weights, whose mean is worse.
_TREND_SHARE = 0.1
#: An optimiser that moves this many times as fast as in its last few stretches has a new loss. By
#: chance, a single latent does so in one stretch of 2,500.
_SPURT, _STRETCHES = 7.0, 9
#: Iterates on a trend may yet go this many times as far as they have come.
_FURTHER = 3.0
#: Beyond that, the regression's mean may lie this many sds from theirs, and its conditional sds may
#: differ by this logarithm. Both are root mean squares.
_MEAN_TOLERANCE, _WIDTH_TOLERANCE = 0.1, 0.5
#: After a steep start, Adam narrows a width ever more slowly. One whose logarithm fell by the first
#: has any way yet to go. One that rose by the second, as under KL annealing, has a new slope.
_NARROWING, _WIDENING = 0.1, 0.3
#: Snapshots taken while the run doubles in length. Those of the last two doublings are kept.
_SNAPSHOTS = 16
#: A factor of zero is a saddle, which noisy steps are slow to leave. So it starts with orthogonal
#: columns of this length.
_FIRST_STRETCH = 2.0
#: The columns share this multiple of the learning rate, because each adds its noise to a variance.
_FACTOR_RATE = 4.0


class Groups(NamedTuple):
    """The plates that hold every latent: their joint `shape`, and each coordinate's `index`."""

    plates: Sequence[str]
    shape: tuple[int, ...]
    index: Tensor  # type: ignore[assignment]


class Loop:
    """The parameters of a guide under stock SVI, and what their iterates have shown.

    Attributes:
        parameters: What the optimiser moves, unconstrained. They are only ever changed in place.
        base: The Gaussian of an earlier fit, if the loop refines one. The parameters are then in
            its units, so that one learning rate suits coefficients of any size.
        iterates: Rows of the step, the mean, the scale, the factor's squared rows, and the factor.
        gradients: Rows of a draw and the gradient there.
        was_drawn: Whether a loss has used the parameters since the owner last reset this.
    """

    def __init__(self, layout: FlatLayout, like: Tensor, options: FitOptions) -> None:
        self.layout, self.rank, self.sketch = layout, options.rank, options.sketch
        size, rank = layout.size, min(options.rank, layout.size)
        what = f"Training rank={options.rank:,} over {size:,} latents"
        check_memory(24 * (rank + 2) * like.nbytes, like.device, what, "Lower the rank.")
        shapes = {"loc": (size,), "scale": (size,), "cov_factor": (size, rank)}
        self.parameters = {name: nn.Parameter(like.new_zeros(s)) for name, s in shapes.items()}
        self.base: LowRankGaussian | None = None
        self._snapshots: RunningMoments | None = None
        self._gain, self.was_drawn = _FACTOR_RATE / (rank + 1), False
        gathered = min(_FEWEST_STEPS, math.ceil(2**22 / (size * rank)))  # Tens of MiB at most.
        self.iterates = History(self._rows, partial(_squares_and_trends, size), 1.2, gathered)
        self.gradients = History(_gradient_rows, _products, 1.4, max(64, size // 4))
        self.forget()
        self._watch()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._watch()  # A copy of a tensor has no hooks.

    @torch.no_grad()
    def restart(self, start: Tensor | LowRankGaussian, init_scale: float | Tensor) -> None:
        """Begin at this mean and width, or refine this Gaussian."""
        loc, scale, factor = self.parameters.values()
        self.base = start if isinstance(start, LowRankGaussian) else None
        loc.copy_(start) if isinstance(start, Tensor) else loc.zero_()
        seeded = torch.Generator("cpu").manual_seed(0)  # Replicas start alike.
        columns = torch.linalg.qr(noise_like(factor, *factor.shape, generator=seeded)).Q
        factor.copy_(columns * ((0.01 if self.base else _FIRST_STRETCH) / self._gain))
        width = torch.ones_like(scale) * (1 if self.base else init_scale)
        scale.copy_(SoftplusTransform().inv(width))
        self.forget()

    def forget(self) -> None:
        """Start the history afresh, from where the parameters now are."""
        self.steps, self._last, self._is_followed = 0, self._position(), True
        self._clear_moments()

    def notice_step(self) -> None:
        """Add the present iterate, if the optimiser has moved it. Only the values can tell."""
        if not (torch.jit.is_tracing() or torch.equal(position := self._position(), self._last)):
            self._last = position
            self.add_iterate()

    def add_iterate(self) -> None:
        self.steps += 1
        size = self.layout.size
        if self._gradient and torch.mul(*self._gradient).min() < 0:
            self._is_followed = False
            self.gradients.clear()
        if stretch := self.iterates.add(self._last):
            self._stretches.append(torch.stack(stretch)[:, :size].mean(0))
            moves = torch.stack([*self._stretches]).diff(dim=0) / softplus(self._last[size:][:size])
            paces = moves.square().sum(1)  # A spurt may have begun in the last stretch but one.
            if len(self._stretches) == _STRETCHES and paces[-1] > _SPURT**2 * paces[:-2].mean():
                self._clear_moments()
        if self.steps % max(1, (1 << self.steps.bit_length()) // (2 * _SNAPSHOTS)) == 0:
            self._locs.append(self._last[:size].clone())
            self._snapshots = None

    def listen(
        self, groups: Groups | None, is_jit: bool, draws: Tensor, pulls: Tensor, weights: Tensor
    ) -> None:
        """Take note of a loss's gradients at some draws, `pulls`, and at their density, `weights`.

        An ELBO weighs the model's loss at a draw as it weighs the draw's density, whether for
        particles, for the size of the data or for mixed precision. So their ratio is free of that.
        """
        if is_jit:  # Then the guide's own code runs only once.
            self.notice_step()
        # A replica sees the gradients of its own rows, and its optimiser follows others.
        is_replica = distributed.is_available() and distributed.is_initialized()
        is_replica = is_replica and distributed.get_world_size() > 1
        if self.layout.size <= MOST_LATENTS and self._is_followed and not is_replica:
            weights = weights[:, groups.index] if groups else weights
            self.gradients.add((draws, pulls.data, weights.data), len(draws))

    def distribution(self, values: Sequence[Tensor], groups: Groups | None) -> "_Trained":
        """The Gaussian of these constrained `values` of the parameters, as a loss is to see it."""
        self.was_drawn = True
        return _Trained(self, self._parts(*values), groups, groups.shape if groups else ())

    @torch.no_grad()
    def result(self) -> Result:
        """The best Gaussian that the steps so far give."""
        size, windows = self.layout.size, self.iterates.windows()
        last = Moments(1, self._rows([self._last])[0], self._last)
        # The weights measure the mean in conditional sds, and the widths by their logarithms.
        loc, raw, spread, factor = last.mean[1:].tensor_split([size, 2 * size, 3 * size])
        own = _correlated(loc, softplus(raw), factor.view(size, -1) * self._gain)
        slopes = torch.cat([raw.sigmoid() / softplus(raw), 0.5 / (self._gain**-2 + spread)])
        of_mean = pad(converted(own.curvature, loc), (1, 2 * size))
        of_width = pad(slopes.square(), (1 + size, 0))
        centre, width = (_settled(windows, weights) or last for weights in (of_mean, of_width))
        gaussian = self._gaussian(torch.cat([centre.mean[: 1 + size], width.mean[1 + size :]]))
        # A factor can creep too slowly to show a trend, so only the regression vouches for it.
        is_converged = size == 1 and min(centre.count, width.count) >= 4 * _FEWEST_STEPS
        if sharper := windows and self._sharpened(gaussian, windows, of_mean):
            gaussian, is_converged = sharper[0], sharper[1] or is_converged
        if self._snapshots is None:
            self._snapshots = RunningMoments(self.layout, self.rank, sketch=self.sketch)
            for mean in map(self.base.colour, self._locs) if self.base else self._locs:
                self._snapshots.update([*self.layout.unflatten(mean).values()])
        report = FitReport(is_converged, calibration="dense" if is_converged else "none")
        report.recipe, report.steps, report.num_snapshots = "svi", self.steps, len(self._locs)
        return Result(self._snapshots, gaussian.to(self._last), report)

    def follow(self, like: Tensor) -> None:
        """Move to the device and dtype of `like`, in place so that an optimiser still holds on."""
        self.notice_step()
        self.parameters.update(nn.ParameterDict(self.parameters).to(like.device, like.dtype))
        self.load(self.state())

    def state(self) -> dict[str, Any]:
        parameters = {name: tensor.detach() for name, tensor in self.parameters.items()}
        seen = {"iterates": self.iterates.state(), "gradients": self.gradients.state()}
        own = {"base": self.base and self.base.state(), "steps": self.steps, "locs": [*self._locs]}
        return {"parameters": parameters, **own, **seen}

    @torch.no_grad()
    def load(self, state: dict[str, Any]) -> None:
        """Take over a state in place, so that an optimiser which holds the parameters goes on."""
        for name, parameter in self.parameters.items():
            parameter.copy_(checked(state["parameters"][name], parameter))
        self.forget()
        self.base = state["base"] and LowRankGaussian.from_state(state["base"]).to(self._last)
        self.steps = int(state["steps"])
        self.iterates.load(state["iterates"], self._rows([self._last])[0])
        self.gradients.load(state["gradients"], self._last[: 2 * self.layout.size])
        self._locs.extend(checked(loc, self.parameters["loc"]) for loc in state["locs"])

    def upgraded(self, old: dict[str, Any]) -> dict[str, Any]:
        """The state of a loop in format 2, which had no factor and averaged no parameters."""
        parameters = old["parameters"]
        self.restart(parameters["iterate"], softplus(parameters["unconstrained_scale"]))
        dense = [block for block in reversed(old["blocks"]) if block["covariance"].dim() == 2]
        blocks = [{**block, "scatter": block["covariance"] * block["count"]} for block in dense]
        counts = [block["count"] for block in blocks]  # They cover the last two thirds of the run.
        gradients = [*zip(accumulate(counts, initial=sum(counts) // 2), blocks, strict=False)]
        return self.state() | {"steps": old["steps"][0], "gradients": gradients}

    def _watch(self) -> None:
        """Keep the scale's gradient, and a copy of it as the loss left it.

        Clipping changes no sign in it, but averaging with another replica's gradient soon does.
        """
        self._gradient: list[Tensor] = []
        if (scale := self.parameters["scale"]).requires_grad:
            scale.register_post_accumulate_grad_hook(partial(_keep_gradient, self._gradient))

    def _position(self) -> Tensor:
        loc, scale, factor = self.parameters.values()
        return torch.cat([loc.data, scale.data, factor.data.flatten()])

    def _rows(self, positions: list[Tensor]) -> Tensor:
        """For the latest iterates."""
        count, size = len(positions), self.layout.size
        first, factors = torch.stack(positions).tensor_split([2 * size], 1)
        steps = torch.arange(self.steps - count, self.steps, device=first.device).to(first)
        spreads = factors.square().view(count, size, -1).sum(2)
        return torch.cat([steps[:, None], first, spreads, factors], 1)

    def _parts(self, loc: Tensor, scale: Tensor, factor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the marginal sds and the factor W."""
        if self.base is None:
            return loc, scale, factor * self._gain
        _, directions, stretch = (converted(part, loc) for part in self.base.axes)
        fitted = directions.T * (stretch.square() - 1).clamp_min(0).sqrt()
        rank = max(fitted.shape[1], factor.shape[1])
        fitted, factor = (pad(part, (0, rank - part.shape[1])) for part in (fitted, factor))
        scale = scale * converted(self.base.stddev, loc)
        return self.base.colour(loc), scale, fitted + factor * self._gain

    def _gaussian(self, row: Tensor) -> LowRankGaussian:
        """Of an average of iterates. What averaging took from the factor goes to the diagonal."""
        size = self.layout.size
        loc, scale, spread, factor = precise(row[1:]).tensor_split([size, 2 * size, 3 * size])
        factor = factor.view(size, -1)
        lost = (spread - factor.square().sum(1)).clamp_min(0) * self._gain**2
        mean, scale, factor = self._parts(loc.clone(), softplus(scale), factor)
        return _correlated(mean, scale, factor, 1 + lost)

    def _sharpened(
        self, averaged: LowRankGaussian, windows: list[Moments], of_mean: Tensor
    ) -> tuple[LowRankGaussian, bool] | None:
        """The regression's Gaussian and whether it is sure, if the iterates bear it out."""
        seen = self.gradients.windows()[-1:]
        if not seen or not (regression := regress(seen[0], averaged)):
            return None
        found, size, run = regression.gaussian, self.layout.size, windows[-1]
        shift = found.whiten(precise(seen[0].mean[:size]))
        travel = precise(run.scatter[1, 1 : 1 + size]) * 12 / max(run.count**2 - 1, 1)
        further = travel * (_FURTHER * _trend_share(run, of_mean))
        further = self.base.offsets(further) if self.base else further
        variances = precise(seen[0].scatter.diagonal()[:size]) / seen[0].count
        spread = _rms((found.curvature * variances).sqrt())
        noise = 2 * max(spread, 1) / math.sqrt(run.count)  # Two standard errors of the draws' mean.
        slack = _rms(found.whiten(found.loc + further)) + noise
        first, recent = next(iter(self.iterates.blocks.values()), run), windows[:2][-1]
        early, late = self._gaussian(first.mean), self._gaussian(recent.mean)
        # Iterates that move away from the regression's mean follow a loss that has since changed.
        jitter = math.sqrt(of_mean @ recent.scatter[0] / recent.count / size)
        away = _rms(found.whiten(late.loc)) - _rms(shift)
        if away > regression.reach * (_MEAN_TOLERANCE + jitter):
            return None
        narrower = (found.curvature / late.curvature).log() / 2
        narrowed = (late.curvature / early.curvature).log() / 2
        is_near = _rms(narrower) < _WIDTH_TOLERANCE + _FURTHER * _rms(narrowed)
        if narrower.mean() > _NARROWING and not -_WIDENING < narrowed.mean() < _NARROWING:
            is_near = bool(narrowed.mean() > 0)
        # Far from the posterior the slope is another, and would mislead.
        if not (is_near and _rms(shift) < min(_MEAN_TOLERANCE + slack, 2 * regression.reach)):
            return None
        is_sure = regression.is_trusted and bool(shift.abs().max() < regression.reach)
        return found if is_sure else found.centred_at(averaged.loc), is_sure

    def _clear_moments(self) -> None:
        self.iterates.clear()
        self.gradients.clear()
        self._stretches: deque[Tensor] = deque(maxlen=_STRETCHES)
        self._locs: deque[Tensor] = deque(maxlen=2 * _SNAPSHOTS)
        self._snapshots = None


def _correlated(loc: Tensor, sds: Tensor, factor: Tensor, diagonal: Any = 1.0) -> LowRankGaussian:
    """With these marginal sds, and the correlations of diag(diagonal) + factor factorᵀ."""
    scale = sds * (diagonal + factor.square().sum(1)).rsqrt()
    return LowRankGaussian(loc, factor.T * scale, scale.square() * diagonal)


def _keep_gradient(kept: list[Tensor], parameter: Any) -> None:
    kept[:] = parameter.grad.data, parameter.grad.data.clone()


def _gradient_rows(heard: list[tuple[Tensor, ...]]) -> Tensor:
    draws, pulls, weights = map(torch.cat, zip(*heard, strict=True))
    return torch.cat([draws, pulls / weights], 1)


def _products(gaps: Tensor) -> Tensor:
    return gaps.T @ gaps


def _squares_and_trends(size: int, gaps: Tensor) -> Tensor:
    """Of all but the factor's own entries: their squares, and their products with the step."""
    tracked = gaps[:, : 1 + 3 * size]
    return torch.stack([tracked.square().sum(0), gaps[:, 0] @ tracked])


def _trend_share(window: Moments, weights: Tensor) -> float:
    """The share of the weighted variance that a straight line explains; all, if nothing moved."""
    squares, trends = window.scatter
    return (weights @ trends.square() / squares[0] / (weights @ squares)).nan_to_num(1).item()


def _settled(windows: list[Moments], weights: Tensor) -> Moments | None:
    """Of the windows without a trend, the one whose mean has the least error (White's MSER)."""
    long = [window for window in windows if window.count >= _FEWEST_STEPS]
    level = [window for window in long if _trend_share(window, weights) < _TREND_SHARE]
    return min(level, key=lambda w: (weights @ w.scatter[0]).item() / w.count**2, default=None)


def _rms(values: Tensor) -> float:
    return values.square().mean().sqrt().item()


class _Trained(TorchDistribution):
    """The Gaussian of a loop's `parts`, as a loss sees it.

    With `groups`, a draw is still one vector, but its density is shared among the plates' entries.
    `RenyiELBO` weighs those apart, and would count a joint density once for each.
    """

    arg_constraints: dict[str, Any] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, loop: Loop, parts: tuple, groups: Groups | None, shape: Sequence) -> None:
        self.loop, self.parts, self.groups = loop, parts, groups
        self._drawn: tuple[Any, Any] = None, None
        super().__init__(torch.Size(shape), parts[0].shape, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "_Trained":
        return _Trained(self.loop, self.parts, self.groups, batch_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        (loc, sds, factor), shape = self.parts, [*map(int, (*sample_shape, *self.batch_shape))]
        shared = len(self.groups.shape) if self.groups else 0
        noise = loc.new_empty(*shape[: len(shape) - shared], *[1] * shared, sum(factor.shape))
        listen = partial(self.loop.listen, self.groups, torch.jit.is_tracing())
        draws, density = _Draw.apply(loc, sds, factor, noise.normal_(), shape, listen)
        if self.groups:  # Not through the draws, whose gradient must be the model's alone.
            unit = noise[..., : len(loc)] + noise[..., len(loc) :] @ factor.T
            squares = unit.square() / (1 + factor.square().sum(1))
            density = density + self._uneven(squares, self.groups)
        self._drawn = draws, density
        return draws

    def log_prob(self, value: Tensor) -> Tensor:
        if value is self._drawn[0]:
            return self._drawn[1]
        joint = _correlated(*self.parts).log_prob(value)
        if not self.groups:
            return joint
        squares = ((value - self.parts[0]) / self.parts[1]).square()
        return joint / math.prod(self.groups.shape) + self._uneven(squares, self.groups)

    def _uneven(self, squares: Tensor, groups: Groups) -> Tensor:
        """How far each group's marginal log density at these squared z-scores exceeds the mean."""
        shares = squares.new_zeros(*squares.shape[:-1], math.prod(groups.shape))
        shares = shares.index_add(-1, groups.index, self.parts[1].log().add(squares, alpha=0.5))
        shape = *squares.shape[: -1 - len(groups.shape)], *groups.shape
        return (shares.mean(-1, keepdim=True) - shares).reshape(shape)


class _Draw(torch.autograd.Function):
    """Draws and their density, whose gradients are shown to `Loop.listen`.

    The derivatives are written out, since autograd's would make a small model's step much slower.
    """

    @staticmethod
    def terms(sds: Tensor, factor: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
        """For Σ = I + WWᵀ and a row u = ε + Wη for each draw, by Woodbury's identity in float64.

        They are W, diag Σ, the scale that gives u the sds, u, η, the root of I + WᵀW, Σ⁻¹W, WᵀΣ⁻¹u
        and Σ⁻¹u.
        """
        factor, noise = precise(factor), precise(noise).view(-1, noise.shape[-1])
        variances, rows = torch.linalg.vecdot(factor, factor).add_(1), factor.T
        own, mixing = noise.tensor_split([len(factor)], 1)
        unit, gram = own.addmm(mixing, rows), rows @ factor
        gram.diagonal().add_(1)
        solved = torch.cholesky_solve(rows, root := torch.linalg.cholesky_ex(gram).L).T
        scale, mixed = precise(sds) * variances.rsqrt(), unit @ solved
        whitened = unit.addmm(mixed, rows, alpha=-1)
        return factor, variances, scale, unit, mixing, root, solved, mixed, whitened

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        loc, sds, factor, noise, shape, ctx.listen = inputs
        ctx.save_for_backward(sds, factor, noise)
        _, _, scale, unit, _, root, _, _, whitened = ctx.terms = _Draw.terms(sds, factor, noise)
        ctx.draws = converted(scale * unit, loc).add_(loc)
        volume = torch.cat([root.diagonal(), scale * math.tau**0.5]).log_().sum()
        energy = converted(volume.add(torch.linalg.vecdot(unit, whitened), alpha=0.5), loc)
        shares = energy.view(noise.shape[:-1]).expand(shape) / (-math.prod(shape) / len(unit))
        return ctx.draws.view(*noise.shape[:-1], -1).clone(), shares

    @staticmethod
    def backward(ctx: Any, of_draws: Tensor, of_density: Tensor) -> tuple:
        # A second derivative needs the terms as functions of the parameters.
        sds, *rest = ctx.saved_tensors
        terms = _Draw.terms(sds, *rest) if torch.is_grad_enabled() else ctx.terms
        factor, variances, scale, unit, mixing, _, solved, mixed, whitened = terms
        pulls, weights = of_draws.reshape(unit.shape), of_density.reshape(len(unit), -1)
        ctx.listen(ctx.draws, pulls, weights)
        of_unit, weights = precise(pulls) * scale, precise(weights).mean(1, keepdim=True)
        of_log_scale = (of_unit * unit).sum(0) - (total := weights.sum())
        of_factor = (of_unit.T @ mixing).addmm_(whitened.T, weights * (mixed - mixing))
        of_factor.addcmul_(total, solved, value=-1)
        of_factor.addcmul_((of_log_scale / variances)[:, None], factor, value=-1)
        of_sds = converted(of_log_scale, sds) / sds
        return pulls.sum(0), of_sds, converted(of_factor, sds), None, None, None
