"""Mean-field variational inference over a network's weights."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyro
import torch
from pyro import distributions as dist
from pyro.infer import SVI, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_value
from torch import nn

from ..core.errors import DivergenceError, SWAGError, check_count, check_positive, check_reiterable
from ..core.gaussian import LowRankGaussian
from ..core.loaders import check_sampler
from ..core.threads import one_at_a_time
from ..core.validation import unvalidated
from ..networks.batches import Batch, BatchParser, Unpack
from ..networks.likelihoods import Likelihood, LikelihoodLike, as_likelihood, checked_noise
from ..networks.modes import differentiable_recurrence
from ..networks.posterior import Draw, Tuning
from ..networks.tuning import Tunable
from .network_noise import residual_noise
from .network_point import copied_weights, flat_values

#: SVI's steps, if no number of epochs is given. It starts from trained weights, so few will do.
SVI_STEPS = 1000
#: The standard deviations move on a log scale, so they need a higher rate than the means.
SVI_SCALE_LR_RATIO = 10.0
#: The last rate as a share of the first. A lower rate leaves less gradient noise in the result.
SVI_FINAL_LR_RATIO = 0.1


class NetworkSVI(Tunable):
    """Pyro's `AutoNormal` over a copy of a trained network, started from its weights.

    The fit runs in the constructor, in a parameter store of its own, with dropout off and
    BatchNorm statistics fixed. `tune` chooses a factor for the variances, and the temperature.

    Args:
        batches: Training inputs and targets: one batch, or a loader.
        likelihood: As for `predict`. Unknown Gaussian noise is learned too.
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
        likelihood: LikelihoodLike = "categorical",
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
        model = self._likelihood = as_likelihood(likelihood)
        data = _TrainingBatches(batches, BatchParser(self.weights.network, True, unpack))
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
            self.tuning = Tuning()
            if model.spread_name == "noise":
                noise = checked_noise(pyro.param("scales.noise").detach())
                self.tuning = Tuning(noise=noise, likelihood=model.name)
        self.fit_seconds = time.perf_counter() - started

    @property
    def default_scales(self) -> tuple[float, float]:
        return 1.0, 0.0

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

    def posterior(self, *, tuning: Tuning | None = None) -> LowRankGaussian:
        scale = (tuning or self.tuning).diagonal_scale or 1.0
        no_rows = self._loc.new_empty(0, len(self._loc))
        return LowRankGaussian(self._loc, no_rows, scale * self._variance)

    def _known_likelihood(self) -> Likelihood | None:
        return super()._known_likelihood() or self._likelihood

    def _model(self, batch: Batch, likelihood: Likelihood, rows: int) -> None:
        prior = dist.Normal(self._loc.new_zeros(()), self._prior_scale).expand(self._loc.shape)
        flat = pyro.sample("weights", prior.to_event(1))
        with self.weights.substituted(flat) as network, differentiable_recurrence(network):
            selected = likelihood.select(batch.to(self.weights.reference()).run(network))
        targets, scored = likelihood.align(batch.targets, likelihood.distribution(selected, 1.0))
        if likelihood.spread_name == "noise":
            first = residual_noise(selected - targets)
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
