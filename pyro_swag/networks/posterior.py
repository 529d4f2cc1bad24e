"""What `predict` and `tune` need from any distribution over a network's weights."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import nn
from torch.distributions import Distribution

from ..core.errors import SWAGError, check_count
from .batches import Unpack
from .draws import Draw, Tuning
from .evaluation import DrawRunner
from .likelihoods import Categorical, Likelihood, LikelihoodLike, as_likelihood
from .weights import NetworkWeights

__all__ = ["Draw", "NetworkPosterior", "Tuning", "likelihood_for"]


class NetworkPosterior:
    """A source of weight draws. Subclasses give `weights`, `draws` and `posterior`."""

    weights: NetworkWeights
    tuning: Tuning

    @property
    def default_scales(self) -> tuple[float, float]:
        """The untuned diagonal and low-rank scales; zero for a part that it does not have."""
        return 0.0, 0.0

    def draws(
        self,
        num_samples: int,
        generator: torch.Generator | None = None,
        antithetic: bool = False,
        tuning: Tuning | None = None,
    ) -> Iterator[Draw]:
        """About `num_samples` draws, under `tuning` if given and else under its own."""
        raise NotImplementedError

    def posterior(self, *, tuning: Tuning | None = None) -> Distribution:
        """The distribution of the flat weights, under `tuning` if given."""
        raise NotImplementedError

    def networks(
        self,
        n: int = 30,
        bn_data: Any = None,
        generator: torch.Generator | None = None,
        *,
        unpack: Unpack | None = None,
    ) -> Iterator[nn.Module]:
        """`n` copies of the network, in eval mode, each under its own draw of the weights.

        They are ordinary modules, for work whose outputs `predict` cannot average, such as
        generating text or detecting objects. Each is made when it is asked for, shares nothing
        with your network or with the others, and has the same weight in an average. A tuned
        temperature or noise is not part of them. The other arguments are those of `predict`.
        """
        runner = DrawRunner(self.weights.network, bn_data, unpack)
        return map(runner.copy, self._equal_draws(check_count("n", n), generator))

    def _equal_draws(
        self, count: int, generator: torch.Generator | None, tuning: Tuning | None = None
    ) -> Iterator[Draw]:
        """Exactly `count` draws that weigh the same, where `draws` may give fewer or more."""
        while count > 0:
            for draw in self.draws(count, generator, False, tuning):
                count -= 1
                yield draw

    def _known_likelihood(self) -> Likelihood | None:
        """The likelihood that it was tuned or fitted with, if any."""
        return self.tuning.tuned_likelihood()


def likelihood_for(posterior: NetworkPosterior, given: LikelihoodLike | None) -> Likelihood:
    """The given likelihood; else the one that `posterior` was tuned with; else a categorical."""
    if given is not None:
        return as_likelihood(given)
    return posterior._known_likelihood() or Categorical()


def agreed_likelihood(likelihoods: Iterable[Likelihood | None], owners: str) -> Likelihood | None:
    """The one likelihood among those that are known."""
    known = [likelihood for likelihood in likelihoods if likelihood is not None]
    first = next(iter(known), None)
    for other in known:
        if other != first:
            raise SWAGError(
                f"The {owners} were tuned with different likelihoods, {first} and {other}. "
                "Pass likelihood= to say which one applies."
            )
    return first


def deal(count: int, shares: Sequence[float], generator: torch.Generator | None) -> list[int]:
    """Divide `count` in proportion to `shares`, rounding at random so that none is favoured."""
    if len(set(shares)) == 1 and count % len(shares) == 0:
        return [count // len(shares)] * len(shares)
    device = "cpu" if generator is None else generator.device
    offset = float(torch.rand((), generator=generator, device=device))
    totals = list(accumulate(shares, initial=0.0))
    edges = [math.floor(count * (total / totals[-1]) + offset) for total in totals]
    return [end - start for start, end in pairwise(edges)]
