"""Uncertainty from SGD: SWAG as a Pyro guide, and for plain PyTorch networks.

`pyro_swag.plots` and `pyro_swag.integrations` are imported on request.
"""

from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any

from . import likelihoods, metrics
from .core.errors import (
    DivergenceError,
    ModelError,
    NotFittedError,
    StateError,
    SWAGError,
    SWAGWarning,
    TooLargeError,
)
from .fitting.report import FitReport
from .guides.auto_swag import AutoSWAG
from .guides.corrected import CorrectedGuide
from .guides.fast_predictive import FastPredictive
from .guides.inference import SWAGInference
from .guides.mixture import AutoMultiSWAG
from .networks.collector import SWAG, MultiSWAG
from .networks.draws import Tuning
from .networks.prediction import Prediction
from .networks.training import fit_swag, swa_schedule
from .predicting.lift import lift
from .predicting.predict import Predictor, predict

if TYPE_CHECKING:
    from . import baselines
    from .analysis.compare import compare
    from .analysis.confidence import confidence_intervals
    from .analysis.diagnose import diagnose
    from .analysis.export import to_arviz
    from .analysis.trajectory import iterates_to_arviz

__all__ = [
    "SWAG",
    "AutoMultiSWAG",
    "AutoSWAG",
    "CorrectedGuide",
    "DivergenceError",
    "FastPredictive",
    "FitReport",
    "ModelError",
    "MultiSWAG",
    "NotFittedError",
    "Prediction",
    "Predictor",
    "SWAGError",
    "SWAGInference",
    "SWAGWarning",
    "StateError",
    "TooLargeError",
    "Tuning",
    "baselines",
    "compare",
    "confidence_intervals",
    "diagnose",
    "fit_swag",
    "iterates_to_arviz",
    "lift",
    "likelihoods",
    "metrics",
    "predict",
    "swa_schedule",
    "to_arviz",
]

# Loaded at first use, so that a training script does not pay for them.
_LAZY_MODULES = ("baselines", "plots")
_LAZY_FUNCTIONS = {
    "compare": ".analysis.compare",
    "confidence_intervals": ".analysis.confidence",
    "diagnose": ".analysis.diagnose",
    "iterates_to_arviz": ".analysis.trajectory",
    "to_arviz": ".analysis.export",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return metadata.version("pyro-swag")
    if name in _LAZY_MODULES:
        return import_module(f".{name}", __name__)
    if name in _LAZY_FUNCTIONS:
        return getattr(import_module(_LAZY_FUNCTIONS[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
