"""A fixed set of draws, for serving."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ..core.checks import check_count
from ..core.memory import check_memory
from .batches import Unpack
from .evaluation import DrawRunner
from .likelihoods import LikelihoodLike
from .posterior import Draw, NetworkPosterior, Tuning, likelihood_for
from .predict import check_posterior, predict
from .prediction import Prediction


class Predictor(NetworkPosterior):
    """Draws weights and refreshes BatchNorm once, so that each call costs only forward passes.

    It holds `num_samples` copies of the weights, and gives the same answer to the same input.
    The arguments are those of `predict`.
    """

    def __init__(
        self,
        posterior: NetworkPosterior,
        likelihood: LikelihoodLike | None = None,
        num_samples: int = 30,
        bn_data: Any = None,
        generator: torch.Generator | None = None,
        *,
        antithetic: bool = False,
        unpack: Unpack | None = None,
    ) -> None:
        check_posterior(posterior)
        self.weights, self.tuning = posterior.weights, posterior.tuning
        self.likelihood, self.unpack = likelihood_for(posterior, likelihood), unpack
        like = self.weights.reference()
        check_memory(
            check_count("num_samples", num_samples)
            * self.weights.layout.size
            * like.element_size(),
            like.device,
            f"Keeping {num_samples:,} draws",
            "Keep fewer, or use predict(), which streams over draws.",
        )
        runner = DrawRunner(self.weights.network, bn_data, unpack)
        self._draws = []
        for draw in posterior.draws(num_samples, generator, antithetic):
            with runner.network(draw):
                buffers = draw.weights.buffers()
            flat = draw.flat.to(like, copy=True)
            self._draws.append(replace(draw, flat=flat, buffers=buffers, needs_refresh=False))

    def draws(
        self,
        num_samples: int,
        generator: torch.Generator | None = None,
        antithetic: bool = False,
        tuning: Tuning | None = None,
    ) -> Iterator[Draw]:
        return iter(self._draws)

    def __call__(self, inputs: Any, **options: Any) -> Prediction:
        """Predict, with any of `predict`'s keyword-only options."""
        return predict(self, inputs, self.likelihood, **{"unpack": self.unpack, **options})
