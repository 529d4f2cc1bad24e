"""The running average of predictive distributions over draws."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import Distribution

from .likelihoods import entropy_from_moments, mean_and_variance, task_of


@dataclass(frozen=True)
class Average:
    """Moments of a weighted mixture of predictive distributions, for one batch.

    Attributes:
        share: The total weight of the draws so far.
        epistemic: The variance, over draws, of their means.
        aleatoric: The mean, over draws, of their variances.
        draw_entropy: The mean, over draws, of their entropies.
        log_density: The mixture's log density at the targets, if there are any.
    """

    task: str
    share: float
    mean: Tensor
    epistemic: Tensor
    aleatoric: Tensor
    draw_entropy: Tensor
    log_density: Tensor | None

    @classmethod
    def of(cls, distribution: Distribution, share: float, targets: Tensor | None) -> "Average":
        task = task_of(distribution)
        mean, variance = mean_and_variance(distribution)
        entropy = entropy_from_moments(task, mean, variance)
        log_density = None if targets is None else distribution.log_prob(targets)
        # The outputs can be a view of the weights, which the next draw overwrites.
        return cls(
            task, share, mean.clone(), torch.zeros_like(mean), variance, entropy, log_density
        )

    @classmethod
    def of_stack(
        cls, distributions: Distribution, share: float, targets: Tensor | None
    ) -> "Average":
        """The average over the first batch dimension, in which each draw has `share`."""
        task = task_of(distributions)
        means, variances = mean_and_variance(distributions)
        (epistemic, mean), count = torch.var_mean(means, 0, correction=0), means.shape[0]
        log_density = None
        if targets is not None:
            log_density = distributions.log_prob(targets).logsumexp(0) - math.log(count)
        return cls(
            task,
            share * count,
            mean,
            epistemic,
            variances.mean(0),
            entropy_from_moments(task, means, variances).mean(0),
            log_density,
        )

    def merge(self, other: "Average") -> "Average":
        share = self.share + other.share
        step = other.share / share
        gap = other.mean - self.mean
        log_density = None
        if self.log_density is not None and other.log_density is not None:
            log_density = torch.logaddexp(
                self.log_density + math.log1p(-step), other.log_density + math.log(step)
            )
        return Average(
            self.task,
            share,
            self.mean.add(gap, alpha=step),
            self.epistemic.lerp(other.epistemic, step).addcmul(gap, gap, value=step * (1 - step)),
            self.aleatoric.lerp(other.aleatoric, step),
            self.draw_entropy.lerp(other.draw_entropy, step),
            log_density,
        )
