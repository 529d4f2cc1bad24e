"""Bayesian model averaging over a network's weights."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from ..core.errors import SWAGError, check_count
from .averager import Averager
from .batches import Batches, BatchParser, Unpack
from .evaluation import DrawRunner
from .likelihoods import Categorical, LikelihoodLike
from .posterior import Draw, NetworkPosterior, likelihood_for
from .prediction import Prediction
from .streamed_scores import streamed_scores


def predict(
    posterior: NetworkPosterior,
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
        posterior: A `SWAG` collector, one of its variants, a `MultiSWAG` or a baseline.
        inputs: A tensor, array, tuple or dict, or a loader of those. Targets found in the
            batches are scored.
        likelihood: ``"categorical"``, ``"bernoulli"``, ``"multilabel"``, ``"gaussian"``, an
            object from `pyro_swag.likelihoods`, or a function from outputs to a distribution.
            By default, the one that the posterior was tuned with, and else ``"categorical"``.
        num_samples: How many weight draws to average.
        bn_data: Training inputs, or a subset, to refresh BatchNorm statistics for each draw.
            False keeps the network's statistics without a warning.
        generator: The source of randomness; by default torch's global one.
        targets: Targets for all the inputs, to get `Prediction.log_density`.
        keep_draws: Also keep each draw's predictions, which memory then grows with.
        scores_only: For a categorical likelihood with many classes, as of a language model. The
            result has only `log_density`, `nll`, `entropy` and `mutual_information`, and memory
            is that of a few batches' logits, however many batches there are.
        antithetic: Draw in pairs mirrored through the mean.
        differentiable: Keep the graph from the inputs to the result.
        batch_size: Split the inputs into batches of at most this many rows.
        unpack: A function from a batch to ``(inputs, targets)``, for unusual batches.
    """
    check_posterior(posterior)
    check_count("num_samples", num_samples)
    network = posterior.weights.network
    parser = BatchParser(network, labelled=False, unpack=unpack)
    batches = Batches("inputs", inputs, parser, batch_size=batch_size)
    model, runner = likelihood_for(posterior, likelihood), DrawRunner(network, bn_data, unpack)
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
        averager.add(_copies(draws) if differentiable else draws, runner)
        return averager.result()


def check_posterior(posterior: Any) -> None:
    if not isinstance(posterior, NetworkPosterior):
        raise SWAGError(
            f"Expected a SWAG collector or another network posterior, not a "
            f"{type(posterior).__name__}. For a Pyro guide, use Predictive or FastPredictive."
        )


def _repeatable(
    posterior: NetworkPosterior, count: int, generator: torch.Generator | None, antithetic: bool
) -> Callable[[], Iterator[Draw]]:
    """A function that gives the same draws at each call."""
    if generator is None:
        seed = int(torch.randint(2**62, (), device="cpu"))
        generator = torch.Generator(posterior.weights.reference().device).manual_seed(seed)
    start = generator.get_state()
    return lambda: posterior.draws(count, generator.set_state(start), antithetic)


def _copies(draws: Iterable[Draw]) -> Iterator[Draw]:
    """The backward pass needs every draw's weights, so they cannot share one buffer."""
    return (replace(draw, flat=draw.flat.clone()) for draw in draws)
