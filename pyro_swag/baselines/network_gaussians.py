"""Gaussians about a plain network's trained weights, by Pyro's SVI and by laplace-torch."""

import inspect
import math
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import pyro
import torch
from pyro import distributions as dist
from pyro.distributions import TorchDistribution, constraints
from pyro.infer import SVI, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_value
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..core.errors import (
    DivergenceError,
    SWAGError,
    check_choice,
    check_count,
    check_positive,
    check_reiterable,
    import_extra,
)
from ..core.gaussian import LowRankGaussian, standard_normal_
from ..core.loaders import check_sampler
from ..core.private import tree_flatten, tree_unflatten
from ..core.threads import one_at_a_time
from ..core.validation import unvalidated
from ..networks.batches import Batch, Batches, BatchParser, Unpack
from ..networks.draws import Draw, Tuning
from ..networks.evaluation import differentiable_recurrence, likelihood_for
from ..networks.likelihoods import (
    Categorical,
    Likelihood,
    LikelihoodLike,
    checked_noise,
)
from ..networks.posterior import MAX_NOISE_SCALES, SMALLEST_NOISE, NetworkPosterior
from ..networks.weights import NetworkWeights
from .network_points import copied_weights, flat_values

#: SVI's steps, if no number of epochs is given. It starts from trained weights, so few will do.
SVI_STEPS = 1000
#: The standard deviations move on a log scale, so they need a higher rate than the means.
SVI_SCALE_LR_RATIO = 10.0
#: The last rate as a share of the first. A lower rate leaves less gradient noise in the result.
SVI_FINAL_LR_RATIO = 0.1


class _FittedGaussian(NetworkPosterior):
    """A Gaussian with one scale for `tune` to choose. BatchNorm keeps the network's statistics."""

    _first_scale = 1.0

    @property
    def default_scales(self) -> tuple[float, float]:
        return self._first_scale, 0.0

    def draws(
        self,
        num_samples: int,
        generator: torch.Generator | None = None,
        antithetic: bool = False,
        tuning: Tuning | None = None,
    ) -> Iterator[Draw]:
        tuning = tuning or self.tuning
        gaussian: Any = self.posterior(tuning=tuning)
        for flat in gaussian.stream(num_samples, generator, antithetic):
            yield Draw(self.weights, flat, 1 / num_samples, tuning, needs_refresh=False)

    def _scale(self, tuning: Tuning | None = None) -> float:
        return (tuning or self.tuning).diagonal_scale or self._first_scale

    def _fitted_likelihood(self, given: LikelihoodLike | None, batches: Iterable) -> Likelihood:
        self.tuning = Tuning()
        self.weights.likelihood = likelihood_for(self, given, batches)
        return self.weights.likelihood


class NetworkSVI(_FittedGaussian):
    """Pyro's `AutoNormal` over a copy of a trained network, started from its weights.

    The fit runs in the constructor, in a parameter store of its own, with dropout off and
    BatchNorm statistics fixed. `tune` chooses a factor for the variances, and the temperature.

    Args:
        batches: Training inputs and targets: one batch, or a loader.
        likelihood: As for `predict`; class labels need none. Unknown Gaussian noise is learned too.
        epochs: Passes over `batches`. By default, as many as make 1,000 steps.
        lr: Adam's first rate for the means; it decays tenfold. The standard deviations, which
            move on a log scale, get ten times as much.
        prior_scale: The standard deviation of each weight's zero-mean Gaussian prior.
        init_scale: The guide's first standard deviation.
        params: The weights to infer, as for `SWAG`.

    Attributes:
        losses: The negative ELBO per training row, for each epoch.
        fit_seconds: How long the fit took.
    """

    def __init__(
        self,
        net: nn.Module,
        batches: Any,
        likelihood: LikelihoodLike | None = None,
        *,
        epochs: int | None = None,
        lr: float = 1e-3,
        prior_scale: float = 1.0,
        init_scale: float = 1e-2,
        params: str | Sequence[str] | None = None,
        unpack: Unpack | None = None,
    ) -> None:
        started = time.perf_counter()
        self.weights = copied_weights(net, params)
        self._prior_scale = check_positive("prior_scale", prior_scale)
        self._loc = flat_values(self.weights)
        data = _TrainingBatches(batches, self.weights.parser(True, unpack))
        model = self._fitted_likelihood(likelihood, data)
        epochs = (
            math.ceil(SVI_STEPS / data.count) if epochs is None else check_count("epochs", epochs)
        )
        guide = AutoNormal(
            self._model,
            init_loc_fn=init_to_value(values={"weights": self._loc}),
            init_scale=check_positive("init_scale", init_scale),
        )
        optimizer = _decaying_adam(check_positive("lr", lr), epochs * data.count)
        svi = SVI(self._model, guide, optimizer, TraceMeanField_ELBO())
        self.losses: list[float] = []
        with one_at_a_time(), pyro.get_param_store().scope(), torch.enable_grad(), unvalidated():
            for _ in range(epochs):
                total = sum(svi.step(batch, model, data.rows) for batch in data)
                if not math.isfinite(total):
                    raise DivergenceError(
                        "The ELBO is not finite. Check the batches for NaN, or lower lr."
                    )
                self.losses.append(total / data.count / data.rows)
            self._loc = guide.locs.weights.detach()
            self._variance = guide.scales.weights.detach().square()
            if model.spread_name == "noise":
                noise = checked_noise(pyro.param("scales.noise").detach())
                self.tuning = Tuning(noise=noise, likelihood=model.name)
        self.fit_seconds = time.perf_counter() - started

    def posterior(self, *, tuning: Tuning | None = None) -> LowRankGaussian:
        no_rows = self._loc.new_empty(0, len(self._loc))
        return LowRankGaussian(self._loc, no_rows, self._scale(tuning) * self._variance)

    def _model(self, batch: Batch, likelihood: Likelihood, rows: int) -> None:
        prior = dist.Normal(self._loc.new_zeros(()), self._prior_scale).expand(self._loc.shape)
        flat = pyro.sample("weights", prior.to_event(1))
        with self.weights.substituted(flat) as network, differentiable_recurrence(network):
            selected = likelihood.select(batch.to(self.weights.reference()).run(network))
        targets, scored = likelihood.align(batch.targets, likelihood.distribution(selected, 1.0))
        if likelihood.spread_name == "noise":
            first = _residual_noise(selected - targets)
            noise = pyro.param("scales.noise", first, dist.constraints.positive)
            density = dist.Normal(selected, noise).log_prob(targets)
        else:
            density = likelihood.distribution(selected, None).log_prob(targets)
        total = density.sum() if scored is None else density[scored].sum()
        pyro.factor("targets", total * rows / len(batch.tensors()[0]))


def _decaying_adam(lr: float, steps: int) -> Any:
    def options(name: str) -> dict[str, float]:
        rate = lr * (SVI_SCALE_LR_RATIO if "scales." in name else 1.0)
        return {"lr": rate, "lrd": SVI_FINAL_LR_RATIO ** (1 / steps), "clip_norm": math.inf}

    return pyro.optim.ClippedAdam(options)


class _TrainingBatches:
    """Counted once, but read anew each epoch, so that a loader's shuffling takes effect."""

    def __init__(self, batches: Any, parser: BatchParser) -> None:
        check_reiterable("batches", batches)
        check_sampler("batches", batches)
        self._batches: Iterable = [batches] if parser.is_one_batch(batches) else batches
        self._parser = parser
        sizes = [len(batch.tensors()[0]) for batch in self]
        if not sizes:
            raise SWAGError("batches is empty: it gave no batches. Check the loader.")
        self.count, self.rows = len(sizes), sum(sizes)

    def __iter__(self) -> Iterator[Batch]:
        return map(self._parser, self._batches)


#: Rows in each Jacobian of a diagonal Laplace fit. Its cost grows with the square of the rows.
JACOBIAN_ROWS = 32

_LOSSES = {
    "categorical": "classification",
    "bernoulli": nn.BCEWithLogitsLoss(reduction="sum"),
    "gaussian": "regression",
}
_IGNORED = -100


class NetworkLaplace(_FittedGaussian):
    """A Gaussian at the trained weights, whose precision is the Gauss-Newton matrix plus a prior.

    Needs the ``laplace`` extra. The fit runs in the constructor, on a copy of the network. Call
    `tune` next: it chooses the prior precision, and the temperature, on validation data.

    Args:
        batches: Training inputs and targets: one batch, or a loader.
        likelihood: Categorical, Bernoulli, or Gaussian with constant noise. Unknown noise is
            estimated from the training residuals. Class labels need no likelihood.
        structure: ``"kron"`` or ``"diag"``.
        params: The weights to cover, as for `SWAG`. ``"kron"`` takes whole `Linear` and `Conv2d`
            layers, and by default all of those.
        prior_precision: Its value until `tune`. By default, that of greatest marginal likelihood.
        num_rows: The size of the training set, if `batches` hold only a sample of it.
        linearised: Predict with the network's first-order expansion around the trained weights,
            as laplace-torch does with ``pred_type="glm", link_approx="mc"``. The Gauss-Newton
            matrix is the curvature of that expansion, so this is the better choice for any
            weights below the last layer, and costs three to four forward passes for each draw.
            Otherwise the draws go through the network itself, where an untuned posterior over
            all weights is usually far too wide.
        stochastic: Estimate the curvature from one target for each row, drawn from the network's
            prediction by torch's global generator. That takes one backward pass for each batch,
            where the exact curvature takes one for each output.

    Attributes:
        fit_seconds: How long the fit took.
    """

    def __init__(
        self,
        net: nn.Module,
        batches: Any,
        likelihood: LikelihoodLike | None = None,
        *,
        structure: str = "kron",
        params: str | Sequence[str] | None = None,
        prior_precision: float | None = None,
        num_rows: int | None = None,
        linearised: bool = False,
        stochastic: bool = False,
        unpack: Unpack | None = None,
    ) -> None:
        laplace = import_extra("laplace", "laplace")
        started = time.perf_counter()
        self.structure = check_choice("structure", structure, ("kron", "diag"))
        if prior_precision is not None:
            check_positive("prior_precision", prior_precision)
        self.weights = copied_weights(net, params)
        if structure == "kron":
            self.weights = _whole_layers(self.weights, strict=params is not None)
        self._loc = flat_values(self.weights)
        parser = self.weights.parser(True, unpack)
        if num_rows is None:
            check_sampler("batches", batches)
        size = JACOBIAN_ROWS if structure == "diag" else None
        data = Batches("batches", batches, parser, ordered=False, batch_size=size)
        model = _supported(self._fitted_likelihood(likelihood, data))
        adapter = _Adapter(self.weights, model, self._loc)
        loader = _Loader(data, adapter)
        rows = len(loader.dataset)
        fitted = (laplace.KronLaplace if structure == "kron" else laplace.DiagLaplace)(
            adapter,
            _LOSSES[model.name],
            temperature=1.0 if num_rows is None else rows / check_count("num_rows", num_rows, rows),
            backend_kwargs={"stochastic": stochastic},
        )
        with torch.enable_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook|By default `link_approx`")
            fitted.fit(loader)
            if prior_precision is None:
                fitted.optimize_prior_precision(pred_type="glm", method="marglik")
                prior_precision = float(fitted.prior_precision)
        self._curvature = fitted.H * (1 / fitted.temperature)
        self._first_scale = 1 / prior_precision  # The scale that `tune` chooses is a variance.
        if model.spread_name == "noise":
            self.tuning = Tuning(noise=checked_noise(adapter.noise), likelihood=model.name)
        self.linearised = linearised
        if linearised:
            _linearise_(self.weights, self._loc)
        self.fit_seconds = time.perf_counter() - started

    @property
    def prior_precision(self) -> float:
        return 1 / self._scale()

    def posterior(self, *, tuning: Tuning | None = None) -> "LowRankGaussian | KroneckerGaussian":
        precision = self._curvature + self._loc.new_tensor([1 / self._scale(tuning)])
        if self.structure == "kron":
            return KroneckerGaussian(self._loc, precision)
        return LowRankGaussian(self._loc, self._loc.new_empty(0, len(self._loc)), 1 / precision)


def _supported(likelihood: Likelihood) -> Likelihood:
    predicts_noise = isinstance(getattr(likelihood, "noise", None), str)
    if predicts_noise or likelihood.name not in _LOSSES:
        raise SWAGError(
            "NetworkLaplace needs a categorical or Bernoulli likelihood, or a Gaussian one with "
            "constant noise. For others, use NetworkSVI."
        )
    return likelihood


def _whole_layers(weights: NetworkWeights, strict: bool) -> NetworkWeights:
    """Those of `weights` that have Kronecker factors. If `strict`, that must be all of them."""
    chosen = dict(zip(map(id, weights.tensors()), weights.layout.shapes, strict=True))
    layers = [(m, [id(p) for p in m.parameters(recurse=False)]) for m in weights.network.modules()]
    uses = Counter(key for _, keys in layers for key in keys)
    names = [
        chosen[key]
        for layer, keys in layers
        if type(layer) in (nn.Linear, nn.Conv2d)
        and getattr(layer, "groups", 1) == 1
        and all(key in chosen and uses[key] == 1 for key in keys)
        for key in keys
    ]
    others = [name for name in chosen.values() if name not in names]
    if others and (strict or not names):
        raise SWAGError(
            f"'{others[0]}' has no Kronecker factors, which need an untied Linear or ungrouped "
            "Conv2d layer, with both its weight and its bias. Change params, or pass "
            "structure='diag'."
        )
    return NetworkWeights(weights.network, names)


class _Adapter(nn.Module):
    """A working copy of the network, with the inputs and outputs that laplace-torch expects."""

    def __init__(self, weights: NetworkWeights, likelihood: Likelihood, like: Tensor) -> None:
        super().__init__()
        working = copied_weights(weights.network, list(weights.layout.shapes))
        self.network = working.network.to(like.dtype).requires_grad_(False)
        for tensor in working.tensors():
            tensor.data = tensor.data.contiguous()
            tensor.requires_grad_()
        self.likelihood, self.like = likelihood, like
        # Outputs and targets are divided by it, since laplace-torch has one noise for all outputs.
        self.noise = like.new_tensor(getattr(likelihood, "noise", None) or 1.0)

    def forward(self, inputs: dict[str, Any]) -> Tensor:
        selected = self.select(inputs)
        if isinstance(self.likelihood, Categorical):
            return selected
        return (selected / self.noise).reshape(len(inputs["input_ids"]), -1)

    def select(self, inputs: dict[str, Any]) -> Tensor:
        with differentiable_recurrence(self.network):
            return self.likelihood.select(inputs["batch"].run(self.network))


class _Loader:
    """Checked batches as dicts, with the `dataset` whose length laplace-torch reads."""

    def __init__(self, batches: Batches, adapter: _Adapter) -> None:
        self._batches, self._adapter = batches, adapter
        rows, squares = 0, adapter.like.new_zeros(())
        for item, outputs, targets in self._checked():
            rows += len(item["input_ids"])
            if adapter.likelihood.spread_name == "noise":
                squares = squares + len(item["input_ids"]) * _residual_noise(outputs - targets) ** 2
        self.dataset = range(rows)
        if adapter.likelihood.spread_name == "noise":
            adapter.noise = (squares / rows).sqrt()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for item, _, targets in self._checked():
            if targets.is_floating_point():
                targets = (targets / self._adapter.noise).reshape(len(item["input_ids"]), -1)
            yield {**item, "labels": targets}

    def _checked(self) -> Iterator[tuple[dict[str, Any], Tensor, Tensor]]:
        likelihood = self._adapter.likelihood
        for batch in self._batches:
            batch = batch.to(self._adapter.like)
            item = {"batch": batch, "input_ids": batch.tensors()[0]}
            with torch.no_grad():
                outputs = self._adapter.select(item)
            if not outputs.isfinite().all():
                raise DivergenceError("The network's outputs are not finite. Check the batches.")
            targets, scored = likelihood.align(batch.targets, likelihood.distribution(outputs, 1.0))
            yield (
                item,
                outputs,
                targets if scored is None else targets.masked_fill(~scored, _IGNORED),
            )


def _residual_noise(residuals: Tensor) -> Tensor:
    """Their root mean square: as in `tune`, for each column of a narrow table, else over all."""
    by_column = residuals.dim() == 2 and residuals.shape[1] <= MAX_NOISE_SCALES
    return (
        residuals.detach().square().mean(0 if by_column else None).sqrt().clamp_min(SMALLEST_NOISE)
    )


class KroneckerGaussian(TorchDistribution):
    """N(loc, precision⁻¹), where `precision` is laplace-torch's `KronDecomposed`."""

    arg_constraints: dict[str, Any] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, loc: Tensor, precision: Any, batch_shape: Sequence[int] = ()) -> None:
        self.loc, self.precision = loc, precision
        super().__init__(torch.Size(batch_shape), loc.shape, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "KroneckerGaussian":
        return KroneckerGaussian(self.loc, self.precision, batch_shape)

    @property
    def mean(self) -> Tensor:
        return self.loc.expand(self.shape())

    @property
    def variance(self) -> Tensor:
        return self.precision.diag(exponent=-1).expand(self.shape())

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self.shape(torch.Size(sample_shape))
        return self.draw(shape[:-1].numel()).reshape(shape)

    def draw(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        """`count` draws as a (count, P) tensor."""
        noise = standard_normal_(self.loc.new_empty(count, len(self.loc)), generator)
        return self.loc + self._power(noise, -0.5)

    def stream(
        self, count: int, generator: torch.Generator | None = None, antithetic: bool = False
    ) -> Iterator[Tensor]:
        """`count` draws, one at a time. With `antithetic`, every second mirrors the last."""
        flat = self.loc
        for number in range(count):
            flat = 2 * self.loc - flat if antithetic and number % 2 else self.draw(1, generator)[0]
            yield flat

    def log_prob(self, value: Tensor) -> Tensor:
        distance = self._power(value - self.mean, 0.5).square().sum(-1)
        return 0.5 * (self.precision.logdet() - len(self.loc) * math.log(2 * math.pi) - distance)

    def _power(self, vectors: Tensor, exponent: float) -> Tensor:
        rows = vectors.reshape(-1, 1, len(self.loc))
        return self.precision.bmm(rows, exponent=exponent).reshape(vectors.shape)


def _linearise_(weights: NetworkWeights, centre: Tensor) -> None:
    """Make the network compute f(x; centre) + J(x) (θ − centre) for its current weights θ.

    Only its `forward` is replaced, so whatever can run a draw can run a linearised one.
    """
    vars(weights.network)["forward"] = _LinearisedForward(weights, centre)
    weights.is_plain = False


class _LinearisedForward:
    """One Jacobian-vector product for each call, so no Jacobian is ever held."""

    def __init__(self, weights: NetworkWeights, centre: Tensor) -> None:
        self._weights, self._centre = weights, centre
        self._forward = weights.network.forward
        self.__signature__ = inspect.signature(self._forward)  # Batches are parsed by it.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        drawn = torch.cat([tensor.reshape(-1) for tensor in self._weights.tensors()])
        leaves: list[Any] = []
        structure: Any = None

        def real_outputs(flat: Tensor) -> dict[int, Tensor]:
            nonlocal leaves, structure
            with self._weights.substituted(flat):
                leaves, structure = tree_flatten(self._forward(*args, **kwargs))
            return {
                place: leaf
                for place, leaf in enumerate(leaves)
                if isinstance(leaf, Tensor) and leaf.is_floating_point()
            }

        with _differentiable_kernels(self._weights.network):
            step = drawn - self._centre
            values, changes, *_ = torch.func.jvp(real_outputs, (self._centre,), (step,))
        for place, value in values.items():
            leaves[place] = value + changes[place]
        return tree_unflatten(leaves, structure)


@contextmanager
def _differentiable_kernels(network: nn.Module) -> Iterator[None]:
    """The fused attention and recurrent kernels have no forward-mode derivative."""
    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        attention = torch.backends.mha
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        if any(isinstance(module, nn.RNNBase) for module in network.modules()):
            backends: list[Any] = [torch.backends.cudnn, torch.backends.mkldnn]
            for backend in backends:
                stack.callback(setattr, backend, "enabled", backend.enabled)
                backend.enabled = False
        yield
