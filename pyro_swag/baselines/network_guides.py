"""SVI, Laplace and point guides for a Pyro network, with the start and the care that SWAG gets."""

import math
import time
from dataclasses import fields, replace
from functools import partial
from typing import Any

import pyro
import torch
from pyro import distributions as dist
from pyro import poutine
from pyro.infer import Trace_ELBO, autoguide
from torch import Tensor
from tqdm.auto import tqdm

from ..core.errors import DivergenceError, SWAGError
from ..core.gaussian import LowRankGaussian, spawn_generator
from ..core.validation import unvalidated
from ..fitting.monitor import Monitor
from ..fitting.network_recipe import Family, HeldOut, fit_network
from ..fitting.options import FitOptions
from ..models.contexts import full_precision
from ..models.target import Target
from .autoguides import keep_params, new_guide, set_covariance

#: The options of `AutoSWAG` that shape its Gaussian, which a baseline replaces, or that resume it.
_NOT_FOR_BASELINES = ("variant", "scale", "sketch", "calibrate", "restarts", "checkpoint")
#: Minibatches whose gradients estimate Laplace's curvature, to about 10% for each weight.
FISHER_BATCHES = 200
#: SVI's first standard deviation, and Adam's rate, as shares of a weight's typical size.
SVI_FIRST_SCALE, SVI_RATE = 0.1, 0.01
#: SVI is scored after these steps, since a wide prior can lead it away from the data. By the last,
#: standard deviations can have moved by a factor of e⁵ or so.
SVI_STOPS = (62, 250, 1000)
#: At each stop it is scored at its own width, and with its variances times this.
SVI_NARROWING = 1 / 16


def fit_network_guide(
    kind: str,
    target: Target,
    options: FitOptions,
    *,
    rank: int = 20,
    steps: int | None = None,
    lr: float | None = None,
) -> Any:
    """Train as `AutoSWAG` does, and fit one of Pyro's autoguides at the trained weights.

    The fit is made without the held-out rows, which choose its width, and then again with them.

    Args:
        kind: ``"normal"``, ``"low_rank"``, ``"laplace"`` or ``"map"``.
        steps: Steps of SVI. By default, held-out rows choose when it stops.
        lr: SVI's rate, as a share of each weight's typical size.
    """
    _refuse_unused(kind, options, steps, lr)
    began, generator = time.perf_counter(), spawn_generator()
    rank = min(rank, target.size) * (kind == "low_rank")
    with tqdm(disable=not options.progress) as bar, torch.no_grad(), full_precision():
        monitor = Monitor(bar)
        spread: Any = {"map": _point, "laplace": partial(laplace, generator, monitor)}.get(
            kind, _StoppedSVI(rank, steps, lr or SVI_RATE, generator, monitor)
        )
        options = replace(options, restarts=0)
        result, params = fit_network(target, options, generator, monitor, spread=spread)
        gaussian, serving = result.gaussian, result.serving
        assert gaussian is not None
        make: Any = {
            "normal": autoguide.AutoNormal,
            "low_rank": partial(autoguide.AutoLowRankMultivariateNormal, rank=rank),
            "laplace": autoguide.AutoDiagonalNormal,
            "map": autoguide.AutoDelta,
        }[kind]
        guide = new_guide(make, target.wrapped(serving.wrap) if serving else target, gaussian.loc)
        if kind != "map":
            rows = gaussian.rows * gaussian.row_scale
            set_covariance(guide, target, gaussian.cov_diag.sqrt(), rows)
        keep_params(guide, target, params)
    if kind == "laplace":
        guide.label, guide.damping, guide.reached_mode = "Laplace (diagonal)", 0.0, False
    if serving:
        call = next(target.data.stream())
        serving.install(target.model, call.args, call.kwargs)
    guide.converged, guide.serving = result.report.converged, serving
    guide.fit_seconds = time.perf_counter() - began
    return guide


def _refuse_unused(kind: str, options: FitOptions, steps: int | None, lr: float | None) -> None:
    for field in fields(options):
        if field.name in _NOT_FOR_BASELINES and getattr(options, field.name) != field.default:
            raise SWAGError(
                f"A baseline cannot use AutoSWAG's {field.name}. Leave it out of recipe_options."
            )
    if kind in ("map", "laplace") and (steps, lr) != (None, None):
        raise SWAGError(
            "A network's point estimate comes from its training alone, so steps and lr would do "
            "nothing. Pass recipe_options={'epochs': ..., 'lr': ...} instead."
        )


def _point(target: Target, centre: Tensor, *_: Any) -> Family:
    point = centre[: target.size]
    mass = LowRankGaussian(point, point.new_zeros(0, len(point)), torch.zeros_like(point))
    return Family(lambda *_: mass, (0.0,), centre[target.size :])


def laplace(
    generator: torch.Generator,
    monitor: Monitor,
    target: Target,
    centre: Tensor,
    units: Tensor,
    *_: Any,
) -> Family:
    """A diagonal precision, with one scale for the data's part and one for the prior's.

    The data's part is the empirical Fisher information, which is the variance of the minibatch
    gradients over the number of batches. The prior's starts at 1 / (typical size)². laplace-torch
    cannot serve here, since a Pyro model may have any likelihood.
    """
    point, params = centre[: target.size], centre[target.size :]
    mean, squares = torch.zeros_like(point), torch.zeros_like(point)
    batches = target.data.stream(generator)
    monitor.begin("curvature", FISHER_BATCHES)
    for count in range(1, FISHER_BATCHES + 1):
        gap = target.gradient(point, params, next(batches))[: target.size] - mean
        mean.add_(gap, alpha=1 / count)
        squares.addcmul_(gap, gap, value=1 - 1 / count)
        monitor.advance()
    fisher = squares / ((FISHER_BATCHES - 1) * target.data.num_batches)
    prior, no_rows = units[: target.size] ** -2, point.new_zeros(0, len(point))

    def at(data_scale: float, prior_scale: float) -> LowRankGaussian:
        return LowRankGaussian(point, no_rows, 1 / (fisher / data_scale + prior / prior_scale))

    return Family(at, (1.0, 1.0), params)


class _StoppedSVI:
    """SVI for `steps`. If they are not given, the first held-out rows that it meets choose them."""

    def __init__(
        self, rank: int, steps: int | None, lr: float, generator: torch.Generator, monitor: Monitor
    ) -> None:
        self._options, self._steps, self._monitor = (rank, lr, generator), steps, monitor

    def __call__(
        self, target: Target, centre: Tensor, units: Tensor, held_out: HeldOut | None
    ) -> Family:
        svi, last = OffsetSVI(target, centre, units, *self._options), self._steps or SVI_STOPS[-1]
        self._monitor.begin("SVI", last)
        if self._steps or held_out is None:
            return svi.run(last, self._monitor)
        found = {stop: svi.run(stop, self._monitor) for stop in SVI_STOPS}

        def score(stop: int) -> float:
            family = found[stop]
            return max(held_out.score(family.at(s), family.params) for s in (1.0, SVI_NARROWING))

        self._steps = max(SVI_STOPS, key=score)
        return found[self._steps]


class OffsetSVI:
    """Pyro's guide and ELBO for the offsets from `centre`, in `units`, so one rate suits all."""

    def __init__(
        self,
        target: Target,
        centre: Tensor,
        units: Tensor,
        rank: int,
        lr: float,
        generator: torch.Generator,
    ) -> None:
        self._target, self._centre, self._units, self._rank = target, centre, units, rank
        self._batches, self._steps = target.data.stream(generator), 0
        self._origin = torch.zeros_like(centre[: target.size])
        self._params_offset = torch.zeros_like(centre[target.size :], requires_grad=True)
        make = partial(autoguide.AutoLowRankMultivariateNormal, rank=rank)
        self._guide: Any = (make if rank else autoguide.AutoDiagonalNormal)(
            self._offset, init_loc_fn=lambda _: self._origin, init_scale=SVI_FIRST_SCALE
        )
        self._draw()
        leaves = dict(self._guide.named_parameters(), params=self._params_offset)
        groups: list[dict[str, Any]] = []
        if rank:  # Each column starts short, and a step changes its length by about the rate.
            factor = leaves.pop("cov_factor").div_(target.size)
            groups.append({"params": [factor], "lr": lr / math.sqrt(target.size)})
        self._optimizer = torch.optim.Adam([*groups, {"params": [*leaves.values()]}], lr)

    def run(self, stop: int, monitor: Monitor) -> Family:
        """Go on to step `stop`."""
        for self._steps in range(self._steps + 1, stop + 1):  # noqa: B020
            self._optimizer.zero_grad()
            with torch.enable_grad(), unvalidated():
                Trace_ELBO().differentiable_loss(self._model, self._draw).backward()
            self._optimizer.step()
            monitor.advance()
        with pyro.get_param_store().scope():
            size, guide = self._target.size, self._guide
            mean, sd = self._point(guide.loc), self._units[:size] * guide.scale
            rows = guide.cov_factor.T * sd if self._rank else sd.new_zeros(0, size)
        if not (mean.isfinite().all() and sd.isfinite().all()):
            raise DivergenceError(f"SVI diverged within {stop} steps. Lower the rate, lr.")

        def at(scale: float) -> LowRankGaussian:
            return LowRankGaussian(mean[:size], rows, scale * sd.square(), math.sqrt(scale))

        return Family(at, (1.0,), mean[size:])

    def _draw(self) -> None:
        with pyro.get_param_store().scope():  # The user's store is left as it is.
            self._guide()

    def _offset(self) -> Tensor:
        return pyro.sample("offset", dist.Normal(self._origin, 1.0).mask(False).to_event(1))

    def _point(self, offset: Tensor) -> Tensor:
        return self._centre + self._units * torch.cat([offset, self._params_offset])

    def _model(self) -> None:
        """SVI needs only the gradient of the log density, which the target computes far faster."""
        point, size = self._point(self._offset()), self._target.size
        with poutine.block():
            at = point.detach()
            gradient = self._target.gradient(at[:size], at[size:], next(self._batches))
        pyro.factor("density", -gradient @ point)
