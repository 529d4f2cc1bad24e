"""Baselines for a plain network: its trained weights, or a Gaussian about them."""

import inspect
import math
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from pyro import distributions as dist
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..core import errors
from ..core.errors import DivergenceError, SWAGError, check_count, check_positive
from ..core.gaussian import LowRankGaussian
from ..core.linalg import working_dtype
from ..core.loaders import check_sampler
from ..core.private import Dropout, tree_flatten, tree_unflatten
from ..core.randomness import draw_seed, noise_like, seeded
from ..core.threads import one_at_a_time
from ..networks.batches import Batch, Batches, Unpack
from ..networks.checkpoints import trained_weights
from ..networks.draws import Draw, Drawing, Tuning
from ..networks.evaluation import differentiable_recurrence, likelihood_for
from ..networks.likelihoods import Categorical, LikelihoodLike, checked_noise
from ..networks.posterior import (
    MAX_NOISE_SCALES,
    SMALLEST_NOISE,
    NetworkPosterior,
    PosteriorMixture,
)
from ..networks.weights import NetworkWeights, copy_network
from .variational import OffsetSVI


def copied_weights(net: nn.Module, params: str | Sequence[str] | None) -> NetworkWeights:
    """The chosen weights of a private copy of `net`, which further training leaves alone."""
    live = NetworkWeights(net, params)
    network = copy_network(live.network).eval()
    network.zero_grad()
    return NetworkWeights(network, list(live.layout.shapes))


def flat_values(weights: NetworkWeights) -> Tensor:
    """The weights as one vector, in float32 at least."""
    like = weights.reference()
    out = like.new_empty(weights.layout.size, dtype=working_dtype(like.dtype))
    return weights.layout.flatten(weights.tensors(), out)


class PointEstimate(NetworkPosterior):
    """A copy of the network as it is now. Once tuned, this is temperature scaling."""

    def __init__(self, net: nn.Module) -> None:
        self.weights = copied_weights(net, trained_weights(net))
        self.tuning = Tuning()

    def _draws(self, wanted: Drawing) -> Iterator[Draw]:
        yield Draw(self.weights, flat_values(self.weights), 1.0, wanted.tuning, needs_refresh=False)

    def posterior(self, *, tuning: Tuning | None = None) -> dist.Distribution:
        return dist.Delta(flat_values(self.weights), event_dim=1)


class DeepEnsemble(PosteriorMixture):
    """Independently trained networks, equally weighted (Lakshminarayanan et al., 2017).

    Every member is used, whatever `num_samples` is. `tune` gives them one temperature.
    The members are copied to the first one's device, where the predictions are averaged.
    """

    def __init__(self, nets: Sequence[nn.Module]) -> None:
        if isinstance(nets, nn.Module) and not isinstance(nets, nn.ModuleList):
            raise SWAGError("DeepEnsemble takes a list of networks. For one, use PointEstimate.")
        super().__init__([PointEstimate(net) for net in nets])
        for member in self.members:
            member.weights.network.to(self.weights.reference().device)


# In eval mode the transformer classes take a fast path that skips their dropout layers.
_DROPPING: tuple[Any, ...] = (
    Dropout,
    nn.RNNBase,
    nn.MultiheadAttention,
    nn.TransformerEncoderLayer,
    nn.TransformerEncoder,
)
_SEED_BUFFER = "mc_dropout_seed"


class MCDropout(PointEstimate):
    """A copy of a network that was trained with dropout, run with its dropout on.

    BatchNorm keeps its statistics. The masks follow `predict`'s generator.

    Args:
        layers: More module classes to run in training mode: those of yours that call
            ``F.dropout(x, p, self.training)``.
    """

    def __init__(self, net: nn.Module, layers: Sequence[type[nn.Module]] = ()) -> None:
        super().__init__(net)
        network = self.weights.network
        if not any(_drops(m) or isinstance(m, tuple(layers)) for m in network.modules()):
            raise SWAGError(
                "The network has no dropout with a rate above zero, so every draw would be the "
                "same. Train it with dropout; if it calls F.dropout, name the class in layers=."
            )
        self._layers = (*_DROPPING, *layers)
        network.register_buffer(_SEED_BUFFER, torch.zeros((), dtype=torch.long), persistent=False)
        stream = _MaskStream()
        network.register_forward_pre_hook(stream.enter, prepend=True)
        network.register_forward_hook(stream.leave, always_call=True)

    def _draws(self, wanted: Drawing) -> Iterator[Draw]:
        flat, share = flat_values(self.weights), 1 / wanted.num_samples
        for _ in range(wanted.num_samples):
            buffers = {_SEED_BUFFER: torch.tensor(draw_seed(wanted.generator), device="cpu")}
            yield Draw(self.weights, flat, share, wanted.tuning, False, buffers, self._layers)

    def posterior(self, *, tuning: Tuning | None = None) -> dist.Distribution:
        raise SWAGError(
            "MC dropout draws masks for each input, not weights, so it has no distribution over "
            "weights. Use it with predict() or compare()."
        )


def _drops(module: Any) -> bool:
    if isinstance(module, Dropout):
        return vars(module)["p"] > 0
    if isinstance(module, nn.RNNBase):
        return module.dropout > 0 and module.num_layers > 1
    return isinstance(module, nn.MultiheadAttention) and module.dropout > 0


class _MaskStream(ExitStack):
    """Dropout takes no generator, so each forward pass borrows the global one and returns it.

    The seed is a buffer, so it belongs to the draw: a `Predictor` repeats its masks.
    """

    def enter(self, network: nn.Module, _: Any) -> None:
        seed = network.get_buffer(_SEED_BUFFER)
        self.enter_context(seeded(int(seed), next(network.parameters()).device))
        seed += 1

    def leave(self, *_: Any) -> None:
        self.close()


#: SVI's steps, if no number of epochs is given. It starts from trained weights, so few will do.
SVI_STEPS = 1000
#: The standard deviations move on a log scale, so they need a higher rate than the means.
SVI_SCALE_LR_RATIO = 10.0
#: The last rate as a share of the first. A lower rate leaves less gradient noise in the result.
SVI_FINAL_LR_RATIO = 0.1


class _FittedGaussian(NetworkPosterior):
    """A Gaussian with one scale for `tune` to choose. BatchNorm keeps the network's statistics."""

    _first_scale = 1.0

    def __init__(self, weights: NetworkWeights) -> None:
        self.weights, self.tuning, self._loc = weights, Tuning(), flat_values(weights)

    @property
    def default_scales(self) -> tuple[float, float]:
        return self._first_scale, 0.0

    def _draws(self, wanted: Drawing) -> Iterator[Draw]:
        (num_samples, generator, antithetic, tuning), flat = wanted, self._loc
        gaussian: Any = self.posterior(tuning=tuning)
        for number in range(num_samples):
            is_mirrored = antithetic and number % 2
            flat = 2 * self._loc - flat if is_mirrored else gaussian.draw(1, generator)[0]
            yield Draw(self.weights, flat, 1 / num_samples, tuning, needs_refresh=False)

    def _scale(self, tuning: Tuning | None = None) -> float:
        return (tuning or self.tuning).diagonal_scale or self._first_scale


class _TrainingRows:
    """A fit's batches, read anew on each pass so that a loader's shuffling takes effect.

    Attributes:
        dataset: Has the number of rows as its length, which is where laplace-torch looks.
        noise: The Gaussian noise, which if unknown is that of the residuals; otherwise one.
    """

    def __init__(self, fitted: _FittedGaussian, batches: Batches, likelihood: Any) -> None:
        self._batches, self._like, weights = batches, fitted._loc, fitted.weights
        self.likelihood = weights.likelihood = likelihood_for(fitted, likelihood, batches)
        self.learns_noise, sizes, squares = self.likelihood.spread_name == "noise", [], []
        for batch in self:
            with torch.no_grad(), weights.substituted(fitted._loc) as network:
                outputs, targets, _ = self.aligned(network, batch)
            sizes.append(len(batch.tensors()[0]))
            if self.learns_noise:  # As in `tune`, each column of a narrow table has its own.
                by_column = outputs.dim() == 2 and outputs.shape[1] <= MAX_NOISE_SCALES
                squares += [sizes[-1] * (outputs - targets).square().mean(0 if by_column else None)]
        if not sizes:
            raise SWAGError("batches is empty: it gave no batches. Check the loader.")
        self.count, self.dataset = len(sizes), range(sum(sizes))
        given = getattr(self.likelihood, "noise", None)
        self.noise = self._like.new_tensor(given if isinstance(given, float | tuple) else 1.0)
        if self.learns_noise:
            self.noise = (torch.stack(squares).sum(0) / sum(sizes)).sqrt().clamp_min(SMALLEST_NOISE)

    def __iter__(self) -> Iterator[Batch]:
        return (batch.to(self._like) for batch in self._batches.once())

    def select(self, network: nn.Module, batch: Batch) -> Any:
        with differentiable_recurrence(network):
            return self.likelihood.select(batch.run(network))

    def aligned(self, network: nn.Module, batch: Batch) -> tuple[Any, Tensor, Tensor | None]:
        """The selected outputs, the targets, and a mask of those that count."""
        outputs = self.select(network, batch)
        if isinstance(outputs, Tensor) and not outputs.isfinite().all():
            raise DivergenceError("The network's outputs hold NaN or infinity. Check the batches.")
        distribution = self.likelihood.distribution(outputs, 1.0)
        return outputs, *self.likelihood.align(batch.targets, distribution)

    def tuning(self, noise: Tensor) -> Tuning:
        found = Tuning(noise=checked_noise(noise), likelihood="gaussian")
        return found if self.learns_noise else Tuning()


class NetworkSVI(_FittedGaussian):
    """Pyro's mean-field guide over a copy of a trained network, started from its weights.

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
        super().__init__(weights := copied_weights(net, params))
        check_sampler("batches", batches)
        parsed = Batches("batches", batches, weights.parser(True, unpack), ordered=False)
        data, size = _TrainingRows(self, parsed, likelihood), len(self._loc)
        epochs = math.ceil(SVI_STEPS / data.count) if epochs is None else epochs
        prior = dist.Normal(self._loc.new_zeros(()), check_positive("prior_scale", prior_scale))
        centre = torch.cat([self._loc, data.noise.log().reshape(-1)])
        rates = check_positive("lr", lr), SVI_SCALE_LR_RATIO * lr
        decay = SVI_FINAL_LR_RATIO ** (1 / (check_count("epochs", epochs) * data.count))

        def loss(batch: Batch, point: Tensor) -> Tensor:
            with weights.substituted(point[:size]) as network:
                outputs, targets, scored = data.aligned(network, batch)
            if data.learns_noise:
                density = dist.Normal(outputs, point[size:].exp()).log_prob(targets)
            else:
                density = data.likelihood.distribution(outputs, None).log_prob(targets)
            total = density.sum() if scored is None else density[scored].sum()
            share = len(batch.tensors()[0]) / len(data.dataset)
            return -total / share - prior.log_prob(point[:size]).sum()

        self.losses = [0.0] * epochs
        with one_at_a_time():
            first_scale = check_positive("init_scale", init_scale)
            svi = OffsetSVI(centre, torch.ones_like(centre), size, 0, first_scale, *rates)
            schedule = torch.optim.lr_scheduler.ExponentialLR(svi.optimizer, decay)
            for epoch, batch in ((epoch, batch) for epoch in range(epochs) for batch in data):
                total = svi.step(partial(loss, batch))
                self.losses[epoch] += total / data.count / len(data.dataset)
                schedule.step()
            gaussian, log_noise = svi.result()
        self._loc, self._variance = gaussian.loc, gaussian.cov_diag
        self.tuning, self.fit_seconds = data.tuning(log_noise.exp()), time.perf_counter() - started

    def posterior(self, *, tuning: Tuning | None = None) -> LowRankGaussian:
        return LowRankGaussian.diagonal(self._loc, (self._scale(tuning) * self._variance).sqrt())


#: Rows in each Jacobian of a diagonal Laplace fit. Its cost grows with the square of the rows.
JACOBIAN_ROWS = 32

_LOSSES = {
    "categorical": "classification",
    "bernoulli": nn.BCEWithLogitsLoss(reduction="sum"),
    "gaussian": "regression",
}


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
        laplace, started = errors.import_extra("laplace", "laplace"), time.perf_counter()
        self.structure = errors.check_choice("structure", structure, ("kron", "diag"))
        if prior_precision is not None:
            check_positive("prior_precision", prior_precision)
        if num_rows is None:
            check_sampler("batches", batches)
        weights, is_kron = copied_weights(net, params), structure == "kron"
        super().__init__(_whole_layers(weights, strict=params is not None) if is_kron else weights)
        parser, size = self.weights.parser(True, unpack), None if is_kron else JACOBIAN_ROWS
        parsed = Batches("batches", batches, parser, ordered=False, batch_size=size)
        data = _TrainingRows(self, parsed, likelihood)
        name, rows = data.likelihood.name, len(data.dataset)
        if name not in _LOSSES or isinstance(getattr(data.likelihood, "noise", None), str):
            raise SWAGError(
                "NetworkLaplace needs a categorical or Bernoulli likelihood, or a Gaussian one "
                "with constant noise. For others, use NetworkSVI."
            )
        share = 1.0 if num_rows is None else rows / check_count("num_rows", num_rows, rows)
        adapter = _Adapter(self.weights, data)
        fitted = (laplace.KronLaplace if is_kron else laplace.DiagLaplace)(
            adapter, _LOSSES[name], temperature=share, backend_kwargs={"stochastic": stochastic}
        )
        with torch.enable_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook|By default `link_approx`")
            fitted.fit(adapter)
            if prior_precision is None:
                fitted.optimize_prior_precision(pred_type="glm", method="marglik")
                prior_precision = float(fitted.prior_precision)
        self._curvature, self.linearised = fitted.H * (1 / share), linearised
        self._first_scale = 1 / prior_precision  # The scale that `tune` chooses is a variance.
        if linearised:  # Only `forward` is replaced, so whatever runs a draw can run these.
            vars(self.weights.network)["forward"] = _LinearisedForward(self.weights, self._loc)
            self.weights.is_plain = False
        self.tuning, self.fit_seconds = data.tuning(data.noise), time.perf_counter() - started

    @property
    def prior_precision(self) -> float:
        return 1 / self._scale()

    def posterior(self, *, tuning: Tuning | None = None) -> "LowRankGaussian | KroneckerGaussian":
        precision = self._curvature + self._loc.new_tensor([1 / self._scale(tuning)])
        if self.structure == "kron":
            return KroneckerGaussian(self._loc, precision)
        return LowRankGaussian.diagonal(self._loc, precision.rsqrt())


def _whole_layers(weights: NetworkWeights, strict: bool) -> NetworkWeights:
    """Those of `weights` that have Kronecker factors. If `strict`, that must be all of them."""
    chosen = dict(zip(map(id, weights.tensors()), weights.layout.shapes, strict=True))
    layers = [(m, [id(p) for p in m.parameters(recurse=False)]) for m in weights.network.modules()]
    uses = Counter(key for _, keys in layers for key in keys)
    plain = (each for each in layers if type(each[0]) in (nn.Linear, nn.Conv2d))
    ungrouped = (keys for layer, keys in plain if getattr(layer, "groups", 1) == 1)
    whole = (keys for keys in ungrouped if all(key in chosen and uses[key] == 1 for key in keys))
    names = [chosen[key] for keys in whole for key in keys]
    others = [name for name in chosen.values() if name not in names]
    if others and (strict or not names):
        raise SWAGError(
            f"'{others[0]}' has no Kronecker factors, which need an untied Linear or ungrouped "
            "Conv2d layer, with both its weight and its bias. Change params, or pass "
            "structure='diag'."
        )
    return NetworkWeights(weights.network, names)


class _Adapter(nn.Module):
    """Both the model and the loader that laplace-torch expects, on a working copy of the network.

    Outputs and targets are divided by the noise, since laplace-torch has one for all outputs.
    """

    def __init__(self, weights: NetworkWeights, data: _TrainingRows) -> None:
        super().__init__()
        working = copied_weights(weights.network, list(weights.layout.shapes))
        self.network = working.network.to(data.noise.dtype).requires_grad_(False)
        for tensor in working.tensors():
            tensor.requires_grad_().data = tensor.data.contiguous()
        self.data, self.dataset = data, data.dataset

    def forward(self, item: dict[str, Any]) -> Tensor:
        outputs = self.data.select(self.network, item["batch"])
        if isinstance(self.data.likelihood, Categorical):
            return outputs
        return (outputs / self.data.noise).reshape(len(item["input_ids"]), -1)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch in self.data:
            with torch.no_grad():
                _, targets, scored = self.data.aligned(self.network, batch)
            first = batch.tensors()[0]
            if targets.is_floating_point():
                targets = (targets / self.data.noise).reshape(len(first), -1)
            labels = targets if scored is None else targets.masked_fill(~scored, -100)
            yield {"batch": batch, "input_ids": first, "labels": labels}


class KroneckerGaussian(dist.TorchDistribution):
    """N(loc, precision⁻¹), where `precision` is laplace-torch's `KronDecomposed`."""

    arg_constraints: dict[str, Any] = {}
    support = dist.constraints.real_vector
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
        noise = noise_like(self.loc, count, len(self.loc), generator=generator)
        return self.loc + self._power(noise, -0.5)

    def log_prob(self, value: Tensor) -> Tensor:
        distance = self._power(value - self.mean, 0.5).square().sum(-1)
        return 0.5 * (self.precision.logdet() - len(self.loc) * math.log(2 * math.pi) - distance)

    def _power(self, vectors: Tensor, exponent: float) -> Tensor:
        rows = vectors.reshape(-1, 1, len(self.loc))
        return self.precision.bmm(rows, exponent=exponent).reshape(vectors.shape)


class _LinearisedForward:
    """f(x; centre) + J(x) (θ − centre) for the current weights θ. No Jacobian is ever held."""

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
            tensors = ((place, t) for place, t in enumerate(leaves) if isinstance(t, Tensor))
            return {place: tensor for place, tensor in tensors if tensor.is_floating_point()}

        # The fused attention and recurrent kernels have no forward-mode derivative.
        with sdpa_kernel(SDPBackend.MATH), ExitStack() as stack:
            attention = torch.backends.mha
            stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
            attention.set_fastpath_enabled(False)
            if any(isinstance(module, nn.RNNBase) for module in self._weights.network.modules()):
                for backend in (torch.backends.cudnn, torch.backends.mkldnn):
                    stack.callback(setattr, backend, "enabled", backend.enabled)
                    backend.enabled = False  # type: ignore[attr-defined]
            step = drawn - self._centre
            values, changes, *_ = torch.func.jvp(real_outputs, (self._centre,), (step,))
        for place, value in values.items():
            leaves[place] = value + changes[place]
        return tree_unflatten(leaves, structure)
