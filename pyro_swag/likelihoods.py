"""Likelihoods with options, for `predict`, `tune` and `lift`."""

from .networks.likelihoods import Bernoulli, Categorical, Gaussian

__all__ = ["Bernoulli", "Categorical", "Gaussian"]
