"""Bayesian model averaging over a network's weights."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from ..core.errors import SWAGError, TooLargeError, check_count
from ..guides.flat_guide import FlatGuide
from ..networks.averaging import Averager, streamed_scores
from ..networks.batches import Unpack
from ..networks.draws import Draw
from ..networks.evaluation import DrawRunner, likelihood_for
from ..networks.likelihoods import Categorical, LikelihoodLike
from ..networks.posterior import NetworkPosterior
from ..networks.prediction import Prediction
from .guide_posterior import GuidePosterior

#: Each draw costs a forward pass, and this many already leave an error of 0.1% of a spread.
MOST_DRAWS = 1_000_000


def predict(
    posterior: NetworkPosterior | FlatGuide,
    inputs: Any,
    likelihood: LikelihoodLike | None = None,
    num_samples: int = 30,
    bn_data: Any = None,
    generator: torch.Generator | None = None,
    *,
    targets: Any = None,
    keep_draws: bool = False,
    scores_only: bool = False,
    antithetic: bool = False,
    differentiable: bool = False,
    batch_size: int | None = None,
    unpack: Unpack | None = None,
) -> Prediction:
    """Average a network's predictive distributions over draws of its weights.

    Memory does not grow with the number of draws, each draw serves all batches, and the network
    is left exactly as it was. For outputs that cannot be averaged, such as generated text, use
    the posterior's `networks`.

    Args:
        posterior: A `SWAG` collector, one of its variants, a `MultiSWAG`, a baseline, or a fitted
            guide whose model observes one site.
        inputs: A tensor, array, table, tuple or dict, or a loader of those. For a guide, each
            batch is the model's arguments. Targets found in the batches are scored.
        likelihood: ``"categorical"``, ``"bernoulli"``, ``"multilabel"``, ``"gaussian"``, an
            object from `pyro_swag.likelihoods`, or a function from outputs to a distribution.
            By default, the one that the posterior was tuned or trained with, or that class labels
            in the batches imply. A guide's model has its own.
        num_samples: How many weight draws to average.
        bn_data: Training inputs, or a subset, to refresh BatchNorm statistics for each draw. The
            posterior remembers them until it is saved. False keeps the network's statistics.
        generator: The source of randomness; by default torch's global one.
        targets: Targets for all the inputs, to get `Prediction.log_density`.
        keep_draws: Also keep each draw's predictions, which memory then grows with.
        scores_only: For a categorical likelihood with many classes, as of a language model. The
            result has only `log_density`, `nll`, `entropy` and `mutual_information`, and memory
            is that of a few batches' logits, however many batches there are.
        antithetic: Draw in pairs mirrored through the mean.
        differentiable: Keep the graph from the inputs to the result.
        batch_size: Split the inputs and `bn_data` into batches of at most this many rows.
        unpack: A function from a batch to ``(inputs, targets)``, for unusual batches.
    """
    posterior = as_posterior(posterior, likelihood, bn_data)
    check_draws(num_samples)
    weights = posterior.weights
    batches = weights.batches("inputs", inputs, unpack=unpack, batch_size=batch_size)
    runner = DrawRunner(bn_data, unpack, batch_size)
    model = likelihood_for(posterior, likelihood, batches, runner.rows(weights), targets=targets)
    if scores_only:
        if keep_draws or differentiable or not isinstance(model, Categorical):
            raise SWAGError(
                "scores_only needs a categorical likelihood, and excludes keep_draws and "
                "differentiable. Leave it out: a full prediction has the same scores."
            )
        again = _repeatable(posterior, num_samples, generator, antithetic)
        return streamed_scores(again, runner, batches, model, targets)  # type: ignore[return-value]
    averager = Averager(batches, model, targets, keep_draws)
    draws = posterior.draws(num_samples, generator, antithetic)
    with torch.set_grad_enabled(differentiable):
        if differentiable:  # The backward pass needs every draw, so they cannot share one buffer.
            averager.add((replace(draw, flat=draw.flat.clone()) for draw in draws), runner)
        elif hasattr(posterior, "average"):  # A `Predictor`.
            posterior.average(averager, runner)
        else:
            averager.add(draws, runner)
        return averager.result()


def as_posterior(posterior: Any, likelihood: Any = None, bn_data: Any = None) -> NetworkPosterior:
    """A collector or baseline as it is, and a guide as a posterior over its model's latents."""
    if isinstance(posterior, NetworkPosterior):
        return posterior
    if not isinstance(posterior, FlatGuide):
        raise SWAGError(
            "Expected a SWAG collector, a network baseline or an AutoSWAG guide, not a "
            f"{type(posterior).__name__}. For any other Pyro guide, use FastPredictive."
        )
    if likelihood is not None or (bn_data is not None and bn_data is not False):
        raise SWAGError(
            "A guide's model has its own likelihood, and the guide its own BatchNorm statistics. "
            "Leave out likelihood and bn_data."
        )
    return GuidePosterior(posterior)


def check_draws(num_samples: int) -> int:
    if check_count("num_samples", num_samples) > MOST_DRAWS:
        raise TooLargeError(
            f"num_samples is {num_samples:,}, and each draw runs the network. The limit is "
            f"{MOST_DRAWS:,}; a few dozen are usually enough."
        )
    return num_samples


def _repeatable(
    posterior: NetworkPosterior, count: int, generator: torch.Generator | None, antithetic: bool
) -> Callable[[], Iterator[Draw]]:
    """A function that gives the same draws at each call."""
    if generator is None:
        seed = int(torch.randint(2**62, (), device="cpu"))
        generator = torch.Generator(posterior.weights.reference().device).manual_seed(seed)
    start = generator.get_state()
    return lambda: posterior.draws(count, generator.set_state(start), antithetic)
