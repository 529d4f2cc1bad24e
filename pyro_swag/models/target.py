"""What a guide is fitted to: a model and its data, as fast functions of flat vectors."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor

from ..core.errors import ModelError, TooLargeError
from ..core.gaussian import LowRankGaussian
from ..core.linalg import has_float64, precise
from ..core.memory import format_bytes
from ..core.randomness import forked_rng, seeded
from ..core.tables import Schema
from ..core.threads import one_at_a_time
from ..core.validation import unvalidated, validated
from .calls import Arguments, Call
from .contexts import InFloat64, ScratchBuffers, full_precision, kept_buffers
from .data import read_data
from .evaluator import BOTH, LOSS, Evaluator, Outputs
from .log_joint import LogJoint, trace_at
from .params import Params, lent, live_params
from .sites import Latents, Model, check_static, find_latents, unblocked
from .sources import Data
from .vectorize import DrawMapper, Values

#: A dense Hessian of this many latents takes 200 MB, and about a minute to factorise.
MAX_HESSIAN_SIZE = 5000
#: Gradients are added to their float64 sums this many at a time, to bound the temporary copies.
SUMMED_ELEMENTS = 1 << 22
#: A loss beyond this has gradients whose squares overflow float32.
OVERFLOWING_LOSS = 1e18
#: An overflowing start is divided by ten at most this often, which covers features up to 1e8.
START_SHRINKINGS = 8
#: The variance of latents that a guide does not see: small beside any sensible prior's.
HIDDEN_LATENT_VARIANCE = 1e-4
#: This many draws notice, two times in three, a Gaussian with 5% of its mass outside the model.
DOMAIN_DRAWS = 20


class Target:
    """The loss U(z, θ) = −log p(z, data | θ), over flat unconstrained latents and parameters.

    A target never changes, and leaves the model's parameters and buffers as it found them.
    Gradients have `size` entries for the latents z, then `params_size` for the model's own
    parameters θ. Where the model fails, as when a Cholesky factor does not exist, the loss is
    infinite and the gradient is not finite.

    The latents that `poutine.block` hides from the guide are fitted too and then dropped, which
    leaves the right marginal posterior for the rest.

    Attributes:
        visible: The guide's own latents, which come first among `latents`.
        start, params: Where a fit starts.
        live_params: The model's own tensors behind `params`, by name.
    """

    def __init__(self, model: Model, visible: Latents, data: Data, evaluator: Evaluator) -> None:
        self.model, self.visible, self.data, self._evaluator = model, visible, data, evaluator
        self.log_joint = evaluator.log_joint
        self.latents = self.log_joint.latents
        self.start = self.latents.initial()
        self.live_params = evaluator.params.live
        self.params = evaluator.params.flatten(self.start)
        self.size, self.params_size = len(self.start), len(self.params)

    @classmethod
    @one_at_a_time()
    def of(
        cls,
        model: Model,
        init: Callable,
        args: tuple,
        kwargs: Mapping[str, Any],
        schema: Schema | None = None,
    ) -> "Target":
        whole = unblocked(model)
        with full_precision(), kept_buffers() as run:
            arguments = Arguments(model, args, kwargs, schema)
            call = arguments.first()
            visible = latents = find_latents(model, init, call.args, call.kwargs)
            if whole is not model:
                latents = find_latents(whole, init, call.args, call.kwargs).starting_with(visible)
            latents, visible = _on_one_device(latents, visible)
            visible = visible.with_schema(arguments.schema)
            check_static(whole, latents, call.args, call.kwargs)
            latents = _without_overflow(whole, latents, call)
            with unvalidated():
                trace = trace_at(whole, latents.constrain(latents.initial()), call)
        harmless = ScratchBuffers(run.updated)(whole) if run.updated else whole
        log_joint = LogJoint(harmless, latents, trace)
        with full_precision():
            data = read_data(log_joint, arguments)
        fixed = [] if arguments.is_loader else call.tensors()
        params = Params(live_params(trace))
        evaluator = Evaluator(log_joint, params, fixed, run.modules.values())
        return cls(whole, visible, data, evaluator)

    @property
    def fallback(self) -> str | None:
        """Why the model runs eagerly, if it does."""
        return self._evaluator.fallback

    def on(self, data: Data) -> "Target":
        """The same model on other data."""
        other = copy.copy(self)
        other.data = data
        return other

    def wrapped(self, handler: Callable[[Model], Model]) -> "Target":
        """The target of `handler(model)`, whose sites must keep their shapes and supports."""
        log_joint = copy.copy(self.log_joint)
        log_joint.model = handler(log_joint.model)
        return self._with(handler(self.model), log_joint)

    def without_jacobians(self) -> "Target":
        """The target whose mode is that of the density in the latents' own supports."""
        log_joint = copy.copy(self.log_joint)
        log_joint.has_jacobians = False
        return self._with(self.model, log_joint)

    def in_float64(self) -> "Target":
        """The same target, for a density that float32 cannot resolve. Its points are float64."""
        if not has_float64(self.start.device):
            raise ModelError(
                f"This model needs float64, which the {self.start.device.type} device lacks. Fit "
                "it on the CPU."
            )
        log_joint = copy.copy(self.log_joint)
        log_joint.model = partial(_in_float64, log_joint.model)
        log_joint.latents = self.latents.converted(Tensor.double)
        other = self._with(partial(_in_float64, self.model), log_joint)
        other.latents = log_joint.latents
        other.start, other.params = self.start.double(), self.params.double()
        return other

    def current_params(self) -> Tensor:
        """The values that the model holds now."""
        return self._evaluator.params.flatten(self.start)

    def starting_at(self, start: Tensor | None = None, params: Tensor | None = None) -> "Target":
        other = copy.copy(self)
        other.start = self.start if start is None else start.detach().to(self.start, copy=True)
        other.params = self.params if params is None else params.detach().to(self.start, copy=True)
        return other

    def named_params(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of flat parameters by name. Leading dimensions are kept."""
        return self._evaluator.params.layout.unflatten(flat) if self.live_params else {}

    def gradient(self, point: Tensor, params: Tensor, batch: Call) -> Tensor:
        """The gradient as estimated from one batch, in the model's dtype."""
        with torch.no_grad(), full_precision():
            return self._evaluator.gradient(point, params, batch)

    def value_and_grad(
        self, points: Tensor, params: Tensor, batch: Call | None = None
    ) -> tuple[Tensor, Tensor]:
        """The loss and its gradient, in float64, at each row of `points`.

        Args:
            params: One vector for all the points, or a row for each.
            batch: Estimate them from this batch, instead of summing over all the data.
        """
        losses, gradients = self._summed(BOTH, points, params, batch)
        return losses, gradients

    def value(self, points: Tensor, params: Tensor, batch: Call | None = None) -> Tensor:
        """The losses of `value_and_grad` alone."""
        return self._summed(LOSS, points, params, batch)[0]

    def differentiable(self, point: Tensor, params: Tensor) -> Tensor:
        """The loss over all the data, which autograd can differentiate with respect to `point`."""
        terms = [self._differentiable(point, params, call) for call in self.data.epoch]
        return torch.stack(terms).sum().to(point.dtype)

    def check_hessian_size(self) -> None:
        if self.size > MAX_HESSIAN_SIZE:
            raise TooLargeError(
                f"A dense Hessian of {self.size:,} latents needs {format_bytes(8 * self.size**2)}, "
                f"and the limit is {MAX_HESSIAN_SIZE:,} latents. Use AutoSWAG or a "
                "low-rank SVI guide, or NetworkLaplace for a network."
            )

    def hessian(self, point: Tensor, params: Tensor) -> Tensor:
        """The exact Hessian of the loss in the latents, over all the data, in float64."""
        self.check_hessian_size()
        total = precise(self.start.new_zeros(self.size, self.size))
        for call in self.data.epoch:
            loss = partial(self._differentiable, params=params, call=call)
            with full_precision():
                total += precise(torch.autograd.functional.hessian(loss, point.to(self.start)))
        return (total + total.T) / 2

    @contextmanager
    def using(self, params: Tensor) -> Iterator[None]:
        """A block in which the model sees `params`. No gradient flows back to them."""
        parts = self._evaluator.params.split(params.detach())
        with one_at_a_time(), lent(self.live_params.values(), parts):
            yield

    def trace(self, point: Tensor, params: Tensor, call: Call) -> Any:
        """A Pyro trace of the model at one point, without validation."""
        with self._running(params, call):
            return trace_at(self.log_joint.model, self.latents.constrain(point), call)

    def deterministic(self, points: Tensor, params: Tensor) -> dict[str, Tensor]:
        """The sites in `log_joint.derived` at each row of `points`, for one fixed batch of data."""
        names = self.log_joint.derived
        if not names:
            return {}
        call = next(iter(self.data.epoch))

        def program(values: Values) -> Values:
            nodes = trace_at(self.log_joint.model, values, call).nodes
            return {name: torch.as_tensor(nodes[name]["value"]) for name in names if name in nodes}

        def values(rows: Any) -> Values:
            return self.latents.constrain(points[rows].to(self.start))

        with self._running(params, call):
            return DrawMapper(program, values(0))(len(points), values)

    def marginal(self, gaussian: LowRankGaussian) -> LowRankGaussian:
        """A Gaussian over all the latents, cut down to the guide's own."""
        size = self.visible.layout.size
        if size == self.size:
            return gaussian
        rows = gaussian.cov_factor.T[:, :size].clone()
        return LowRankGaussian(gaussian.loc[:size].clone(), rows, gaussian.cov_diag[:size].clone())

    def widened(self, gaussian: LowRankGaussian) -> LowRankGaussian:
        """A Gaussian over the guide's latents, joined by a small cloud for the hidden ones."""
        rest = self.start[self.visible.layout.size :]
        gaussian = gaussian.to(rest)
        return LowRankGaussian(
            torch.cat([gaussian.loc, rest]),
            torch.nn.functional.pad(gaussian.cov_factor.T, (0, len(rest))),
            torch.cat([gaussian.cov_diag, torch.full_like(rest, HIDDEN_LATENT_VARIANCE)]),
        )

    def _with(self, model: Model, log_joint: LogJoint) -> "Target":
        other = copy.copy(self)
        other.model, other.log_joint = model, log_joint
        other._evaluator = self._evaluator.of(log_joint)
        return other

    @contextmanager
    def _running(self, params: Tensor, call: Call) -> Iterator[None]:
        parts = self._evaluator.params.split(params.detach())
        with self._evaluator.running(parts), full_precision(), seeded(call.seed, self.start.device):
            yield

    def _differentiable(self, point: Tensor, params: Tensor, call: Call) -> Tensor:
        # The backward pass comes after the loan of `params` has ended, so it keeps its own view.
        keeping_views = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda view: view)
        with self._running(params, call), keeping_views:
            return -call.weight * self.log_joint(point, call)

    def _summed(
        self, outputs: Outputs, points: Tensor, params: Tensor, batch: Call | None
    ) -> list[Tensor]:
        shapes = [(), (self.size + self.params_size,)]
        step = max(1, SUMMED_ELEMENTS // shapes[1][0])
        with torch.no_grad(), full_precision():
            points, params = points.to(self.start), params.to(self.start)
            like = precise(points.new_zeros(()))
            totals = [like.new_zeros(len(points), *shapes[number]) for number in outputs]
            for call in self.data.epoch if batch is None else [batch]:
                for start in range(0, len(points), step):
                    rows = slice(start, start + step)
                    own = params if params.dim() == 1 else params[rows]
                    parts = self._evaluator.each(outputs, points[rows], own, call)
                    for total, part in zip(totals, parts, strict=True):
                        total[rows].add_(precise(part), alpha=call.weight if batch is None else 1)
            # A density that is NaN or infinitely high is as much a failure as an error is.
            totals[0].nan_to_num_(math.inf, math.inf, math.inf)
        return totals


def _in_float64(model: Model, *args: Any, **kwargs: Any) -> Any:
    with InFloat64():
        return model(*args, **kwargs)


def _on_one_device(*groups: Latents) -> list[Latents]:
    """A scalar prior may be on the CPU while the rest of a model is on an accelerator."""
    devices = [site.value.device for site in groups[0].sites.values()]
    device = next((device for device in devices if device.type != "cpu"), devices[0])
    starts = ({name: s.value.to(device) for name, s in group.sites.items()} for group in groups)
    return [group.starting_at(start) for group, start in zip(groups, starts, strict=True)]


@torch.no_grad()
@unvalidated()
def _without_overflow(model: Model, latents: Latents, call: Call) -> Latents:
    """Pull the start toward zero if the density overflows there, as under an exponential link."""
    start = latents.initial()
    log_joint = LogJoint(model, latents, trace_at(model, latents.constrain(start), call))
    for power in range(START_SHRINKINGS + 1):
        with suppress(torch.linalg.LinAlgError):
            if log_joint(shrunk := start / 10**power, call) > -OVERFLOWING_LOSS:
                return latents.starting_at(latents.constrain(shrunk)) if power else latents
    return latents


def check_point(target: Target, point: Tensor, params: Tensor | None = None) -> None:
    """Refuse a mean, mode or draw at which the model fails validation, if that is switched on."""
    _validate(target, zip(repeat(point[: target.size]), target.data.epoch), params)


def check_gaussian(
    target: Target,
    gaussian: LowRankGaussian,
    params: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> None:
    """As `check_point` for the mean, and for a few draws on one batch each."""
    check_point(target, gaussian.loc, params)
    calls = chain.from_iterable(repeat(target.data.epoch))
    _validate(target, zip(gaussian.draw(DOMAIN_DRAWS, generator), calls, strict=False), params)


@torch.no_grad()
@validated()
def _validate(target: Target, pairs: Iterable[tuple[Tensor, Call]], params: Tensor | None) -> None:
    """A fit runs without validation, so it can follow a density beyond the model's domain."""
    using = nullcontext() if params is None else target.using(params)
    with using, full_precision(), forked_rng(target.start.device):
        for point, call in pairs:
            try:
                with seeded(call.seed, target.start.device):
                    target.log_joint(point.to(target.start), call)
            except (ValueError, torch.linalg.LinAlgError) as error:
                fault = str(error).partition(", but found")[0][:300].rstrip(".")
                raise ModelError(
                    f"The fit reaches values at which the model is not defined. {fault}. Give the "
                    "latents priors whose supports keep every argument and observation valid, or "
                    "transform them in the model."
                ) from None
