"""What to compare SWAG with.

The functions fit Pyro models and return guides. The classes wrap networks, serve `predict`,
`tune` and `compare` as a collector does, and become guides through `lift`.
"""

from .plain_networks import DeepEnsemble, MCDropout, NetworkLaplace, NetworkSVI, PointEstimate
from .pyro_guides import (
    fit_guide,
    fit_laplace,
    fit_low_rank,
    fit_map,
    fit_multivariate_normal,
    fit_normal,
)

__all__ = [
    "DeepEnsemble",
    "MCDropout",
    "NetworkLaplace",
    "NetworkSVI",
    "PointEstimate",
    "fit_guide",
    "fit_laplace",
    "fit_low_rank",
    "fit_map",
    "fit_multivariate_normal",
    "fit_normal",
]
