"""Uncertainty from SGD: SWAG as a Pyro guide, and for plain PyTorch networks."""

from .core import metrics
from .core.errors import SWAGError, SWAGWarning
from .networks import likelihoods
from .networks.collector import SWAG
from .networks.mixture import MultiSWAG
from .networks.predict import predict
from .networks.predictor import Predictor
from .networks.training import fit_swag, swa_schedule

__all__ = [
    "SWAG",
    "MultiSWAG",
    "Predictor",
    "SWAGError",
    "SWAGWarning",
    "fit_swag",
    "likelihoods",
    "metrics",
    "predict",
    "swa_schedule",
]
