"""A network and its collector as a Pyro model and guide."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import pyro
import torch
from pyro import distributions as dist
from pyro import poutine
from torch import Tensor

from ..core.errors import SWAGError, check_count, check_positive
from ..core.estimators import LABELS
from ..core.mixture import Empirical, Mixture
from ..core.private import tree_map_only
from ..core.tables import Schema
from ..guides.flat_guide import FixedGuide
from ..models.sites import INITIAL_VALUE, Latents, LatentSite
from ..networks.batches import Batch, forward_of
from ..networks.draws import Draw, Tuning
from ..networks.evaluation import DrawRunner, likelihood_for
from ..networks.likelihoods import UNKNOWN_NOISE, Likelihood, LikelihoodLike
from ..networks.posterior import NetworkPosterior
from ..networks.weights import NetworkWeights


class NetworkModel:
    """A Pyro model with a normal prior on each chosen weight. See `lift`."""

    def __init__(
        self,
        posterior: NetworkPosterior,
        start: Tensor,
        likelihood: Likelihood,
        prior_scale: float,
        keeps_statistics: bool,
        num_rows: int | None,
    ) -> None:
        self.weights, self.tuning = posterior.weights, posterior.tuning
        self.start = self.weights.layout.unflatten(start)
        self.likelihood = likelihood
        self.prior_scale = check_positive("prior_scale", prior_scale)
        self.num_rows = None if num_rows is None else check_count("num_rows", num_rows)
        self.spread = self.tuning.spread(self.likelihood)
        if self.likelihood.spread_name == "noise" and self.spread is None:
            raise SWAGError(UNKNOWN_NOISE)
        self._runner = DrawRunner(False if keeps_statistics else None)
        self._stale_layers = [] if keeps_statistics else self.weights.stale_layers()
        self._parser = self.weights.parser()

    def __call__(self, *inputs: Any, y: Tensor | None = None, **named_inputs: Any) -> Any:
        batch = self._batch(inputs, named_inputs)
        values = []
        for name, start in self.start.items():
            prior = dist.Normal(start.new_zeros(()), self.prior_scale).expand(start.shape)
            values.append(pyro.sample(name, prior.to_event(), infer={INITIAL_VALUE: start}))
            if values[-1].numel() != start.numel():
                raise SWAGError("A network takes one draw at a time. Use FastPredictive for many.")
        flat = torch.cat([value.reshape(-1) for value in values])
        # A refresh has no gradient and costs a pass over bn_data, so training goes without.
        is_training = flat.requires_grad and not batch.is_one_row()
        draw = Draw(self.weights, flat, 1.0, self.tuning, needs_refresh=not is_training)
        with self._runner.network(draw) as network:
            for layer in self._stale_layers if is_training else ():
                layer.training = True
            outputs = self.likelihood.select(forward_of(network)(batch))
        if self.likelihood.name in ("gaussian", "bernoulli"):
            outputs = tree_map_only(Tensor, lambda t: t.squeeze(-1) if t.dim() > 1 else t, outputs)
        distribution = self.likelihood.distribution(outputs, self.spread)
        self._observe(distribution, batch.targets if y is None else y)
        if self.spread is not None and self.likelihood.spread_name == "temperature":
            is_gaussian = self.likelihood.name == "gaussian"
            outputs = (outputs[0], distribution.stddev) if is_gaussian else outputs / self.spread
        return self.likelihood.restore_layout(outputs)

    def _batch(self, inputs: tuple, named: dict[str, Any]) -> Batch:
        inputs = inputs[:-1] if inputs and inputs[-1] is None else inputs
        if named and inputs:
            return Batch(inputs, named)
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            return self._parser(inputs[0])
        return self._parser(named or inputs)

    def _observe(self, distribution: Any, targets: Tensor | None) -> None:
        scored = None
        if targets is not None:
            checks = dist.is_validation_enabled()
            targets, scored = self.likelihood.align(targets, distribution, checks)
        shape = distribution.batch_shape
        with ExitStack() as stack:
            if self.num_rows is not None and shape:
                stack.enter_context(poutine.scale(scale=self.num_rows / shape[0]))
            for axis, size in enumerate(shape):
                name = f"data_{axis}" if axis else "data"
                stack.enter_context(pyro.plate(name, size, dim=axis - len(shape)))
            if scored is not None:
                stack.enter_context(poutine.mask(mask=scored))
            pyro.sample("y", distribution, obs=targets)


def lift(
    posterior: NetworkPosterior,
    likelihood: LikelihoodLike | None = None,
    *,
    prior_scale: float = 1.0,
    bn_data: Any = None,
    num_rows: int | None = None,
) -> tuple[NetworkModel, FixedGuide]:
    """A Pyro model and guide for a network's collector, mixture, baseline or `Predictor`.

    The model takes the network's inputs and then, optionally, the targets. It has one latent for
    each collected weight, under its name, and observes the site ``"y"``. `AutoSWAG` and the
    baselines start at the trained weights. The guide is the posterior as it is now, with its
    restarts and its tuning. The model returns the network's outputs at the tuned temperature. The
    network is never changed.

    Args:
        likelihood: As for `predict`.
        prior_scale: The standard deviation of each weight's prior.
        bn_data: As for `predict`. While the weights are being trained, BatchNorm then uses each
            batch's own statistics.
        num_rows: The size of the training set, to scale minibatches by in your own SVI loop.
    """
    if not isinstance(posterior, NetworkPosterior):
        raise SWAGError(
            "lift() takes a SWAG collector, a network baseline or a Predictor, not a "
            f"{type(posterior).__name__}. A guide needs no lifting."
        )
    weights, distribution = posterior.weights, posterior.distribution()
    rows = list(DrawRunner(bn_data).rows(weights))
    first = next(posterior.draws(1, torch.Generator(weights.reference().device)))
    keeps_statistics = bn_data is False or not (rows or first.needs_refresh or first.buffers)
    for member in getattr(posterior, "members", ()):
        _check_shares_model(member, posterior, refreshes_buffers=not keeps_statistics)
    likelihood = likelihood_for(posterior, likelihood, rows)
    main = distribution
    while isinstance(main, Mixture):  # The mean of several modes is no network at all.
        main = main.components[0]
    start = (main.points[0] if isinstance(main, Empirical) else main.mean).clone()
    model = NetworkModel(posterior, start, likelihood, prior_scale, keeps_statistics, num_rows)
    if not keeps_statistics:  # Asks for bn_data now, and not in the middle of a fit.
        with model._runner.network(Draw(weights, start, 1.0, posterior.tuning)):
            pass
    real = dist.constraints.real
    sites = [
        LatentSite(name, start, dist.constraints.independent(real, start.dim()), start.dim(), ())
        for name, start in model.start.items()
    ]
    guide = FixedGuide(model, Latents(sites, ["y"], _schema(weights)), distribution)
    guide.moments = getattr(posterior, "moments", None)
    variant = LABELS.get(getattr(posterior, "variant_name", ""))
    guide.label = getattr(posterior, "label", None) or variant or type(posterior).__name__
    return model, guide


def _schema(weights: NetworkWeights) -> Schema:
    """The collector's columns and categories, under every name that the model can take them by."""
    parser, schema = weights.parser(), weights.forms.schema
    order = [*parser.names[: max(1, len(parser.required))], "targets"]
    aliases = {"y": "targets"} | {f"argument {n + 1}": name for n, name in enumerate(order)}

    def aliased(known: dict[str, Any]) -> dict[str, Any]:
        return known | {alias: known[name] for alias, name in aliases.items() if name in known}

    return Schema(aliased(schema.columns), aliased(schema.categories))


def _check_shares_model(
    member: NetworkPosterior, mixture: NetworkPosterior, refreshes_buffers: bool
) -> None:
    own, shared = ({**p.weights.fixed(), **p.weights.overrides} for p in (member, mixture))
    exempt = member.weights.buffers() if refreshes_buffers and member.weights.stale_layers() else {}
    differing = [n for n in own if n not in exempt and not torch.equal(own[n], shared[n])]
    if differing or (member.tuning != Tuning() and mixture.tuning == Tuning()):
        raise SWAGError(
            f"The members differ in {repr(differing[0]) if differing else 'their tuning'}, so one "
            "model cannot serve them all. Collect all their weights, pass bn_data, and tune the "
            "mixture as a whole; or lift each member."
        )
