"""What the experiments' figures share."""

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from .experiment import Experiment

_ORDER = (
    "SGD",
    "SWA",
    "SWAG",
    "SWAG, tuned",
    "MultiSWAG + temperature",
    "SWA + temperature",
    "SWAG-Diagonal",
    "Deep ensemble + temperature",
    "Laplace, Kronecker",
    "SWAG + temperature",
)


def colour(method: str) -> str:
    return f"C{_ORDER.index(method)}"


def save(figure: Figure, experiment: Experiment, topic: str) -> None:
    figure.savefig(experiment.output / f"deep-{experiment.name}-{topic}.png", dpi=85)
    plt.close(figure)
