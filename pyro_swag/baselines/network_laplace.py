"""Diagonal and Kronecker Laplace approximations for networks, through laplace-torch."""

import time
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import (
    DivergenceError,
    SWAGError,
    check_choice,
    check_count,
    check_positive,
    import_extra,
)
from ..core.gaussian import LowRankGaussian
from ..core.loaders import check_sampler
from ..networks.batches import Batches, BatchParser, Unpack
from ..networks.likelihoods import (
    Categorical,
    Likelihood,
    LikelihoodLike,
    as_likelihood,
    checked_noise,
)
from ..networks.modes import differentiable_recurrence
from ..networks.posterior import Draw, Tuning
from ..networks.tuning import Tunable
from ..networks.weights import NetworkWeights
from .network_kronecker import KroneckerGaussian
from .network_linearised import linearise_
from .network_noise import residual_noise
from .network_point import copied_weights, flat_values

#: Rows in each Jacobian of a diagonal Laplace fit. Its cost grows with the square of the rows.
JACOBIAN_ROWS = 32

_LOSSES = {
    "categorical": "classification",
    "bernoulli": nn.BCEWithLogitsLoss(reduction="sum"),
    "gaussian": "regression",
}
_IGNORED = -100


class NetworkLaplace(Tunable):
    """A Gaussian at the trained weights, whose precision is the Gauss-Newton matrix plus a prior.

    Needs the ``laplace`` extra. The fit runs in the constructor, on a copy of the network. Call
    `tune` next: it chooses the prior precision, and the temperature, on validation data.

    Args:
        batches: Training inputs and targets: one batch, or a loader.
        likelihood: Categorical, Bernoulli, or Gaussian with constant noise. Unknown noise is
            estimated from the training residuals.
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
        likelihood: LikelihoodLike = "categorical",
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
        model = self._likelihood = _supported(as_likelihood(likelihood))
        self.weights = copied_weights(net, params)
        if structure == "kron":
            self.weights = _whole_layers(self.weights, strict=params is not None)
        self._loc = flat_values(self.weights)
        adapter = _Adapter(self.weights, model, self._loc)
        parser = BatchParser(self.weights.network, True, unpack)
        if num_rows is None:
            check_sampler("batches", batches)
        size = JACOBIAN_ROWS if structure == "diag" else None
        loader = _Loader(
            Batches("batches", batches, parser, ordered=False, batch_size=size), adapter
        )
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
        self._prior_variance = 1 / prior_precision
        self.tuning = Tuning()
        if model.spread_name == "noise":
            self.tuning = Tuning(noise=checked_noise(adapter.noise), likelihood=model.name)
        self.linearised = linearised
        if linearised:
            linearise_(self.weights, self._loc)
        self.fit_seconds = time.perf_counter() - started

    @property
    def default_scales(self) -> tuple[float, float]:
        """The scale that `tune` searches, as `diagonal_scale`, is the prior's variance."""
        return self._prior_variance, 0.0

    @property
    def prior_precision(self) -> float:
        return 1 / (self.tuning.diagonal_scale or self._prior_variance)

    def draws(
        self,
        num_samples: int,
        generator: torch.Generator | None = None,
        antithetic: bool = False,
        tuning: Tuning | None = None,
    ) -> Iterator[Draw]:
        tuning = tuning or self.tuning
        for flat in self.posterior(tuning=tuning).stream(num_samples, generator, antithetic):
            yield Draw(self.weights, flat, 1 / num_samples, tuning, needs_refresh=False)

    def posterior(self, *, tuning: Tuning | None = None) -> LowRankGaussian | KroneckerGaussian:
        variance = (tuning or self.tuning).diagonal_scale or self._prior_variance
        precision = self._curvature + self._loc.new_tensor([1 / variance])
        if self.structure == "kron":
            return KroneckerGaussian(self._loc, precision)
        return LowRankGaussian(self._loc, self._loc.new_empty(0, len(self._loc)), 1 / precision)

    def _known_likelihood(self) -> Likelihood | None:
        return super()._known_likelihood() or self._likelihood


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
            return selected.movedim(self.likelihood.class_dim(selected.dim()), -1)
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
                squares = squares + len(item["input_ids"]) * residual_noise(outputs - targets) ** 2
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
