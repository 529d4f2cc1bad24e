"""What the experiments' figures share."""

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from .experiment import Experiment

COLOURS = {
    "SGD": "C0",
    "SWA": "C1",
    "SWAG": "C2",
    "SWAG, tuned": "C3",
    "SWAG + temperature": "C3",
    "MultiSWAG, tuned": "C4",
    "MultiSWAG + temperature": "C4",
    "SWA + temperature": "C5",
    "SWAG-Diagonal": "C6",
    "Deep ensemble + temperature": "C7",
    "Laplace, Kronecker": "C8",
}


def save(figure: Figure, experiment: Experiment, topic: str) -> None:
    figure.savefig(experiment.output / f"deep-{experiment.name}-{topic}.png", dpi=85)
    plt.close(figure)
