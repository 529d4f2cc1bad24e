"""What a drifting run loses, and which remedies help. No test row is read."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import pandas as pd
from torch import Tensor, nn

from pyro_swag import SWAG, MultiSWAG, diagnose, predict
from pyro_swag.networks.tuning import Tunable

from ..markdown import markdown
from .experiment import Experiment
from .training import Training

#: The training rows and the learning rate of each short run of a small perceptron.
SHORT_RUNS = ((2000, 0.05), (12_000, 0.05), (54_000, 0.05), (54_000, 0.003))
#: Their steps before the first snapshot, and between snapshots.
WARM_UP, EVERY = 200, 25
#: The snapshots that are diagnosed. Each run goes on for as many again.
WINDOW = 40
DRAWS = 10

#: A network, and its flat weights at each snapshot in order.
Path = tuple[nn.Module, Sequence[Tensor]]


def report(experiment: Experiment) -> str:
    """Short runs of a small perceptron on the setting's data."""
    if experiment.recipe.architecture != "mlp":
        raise SystemExit("The drift step trains small perceptrons. Use the setting 'fashion'.")
    table = []
    for rows, rate in SHORT_RUNS:
        paths = [_short_path(experiment, rows, rate, seed) for seed in experiment.seeds]
        runs = pd.DataFrame(_remedies(experiment, path) for path in paths)
        pooled = MultiSWAG([_collected(path, slice(WINDOW)) for path in paths])
        nlls = {**runs.iloc[:, 2:].mean(), "MultiSWAG": _nll(experiment, pooled)}
        table.append(
            {
                "Rows": f"{rows:,}",
                "Rate": f"{rate:g}",
                "Drift share": f"{runs.drift_share.mean():.0%}",
                "Loss falling": f"{runs.is_falling.sum()} of {len(runs)}",
                **{remedy: f"{nll:.3f}" for remedy, nll in nlls.items()},
            }
        )
    return markdown(table)


def _remedies(experiment: Experiment, path: Path) -> dict[str, float]:
    """The held-out NLL of a first window of snapshots, and with each remedy alone."""
    first, tuned = _collected(path, slice(WINDOW)), _collected(path, slice(WINDOW))
    tuned.tune(_half(experiment, 0), **_options(experiment))
    early, late = (
        _nll(experiment, _collected(path, part).variant("swa"), half=0)
        for part in (slice(WINDOW // 2), slice(WINDOW // 2, WINDOW))
    )
    return {
        "drift_share": diagnose(first).drift_share,
        "is_falling": late < early,
        "As collected": _nll(experiment, first),
        "Tuned": _nll(experiment, tuned),
        "Later": _nll(experiment, _collected(path, slice(-WINDOW, None))),
        "Longer": _nll(experiment, _collected(path, slice(None))),
    }


def _collected(path: Path, part: slice) -> SWAG:
    network = copy.deepcopy(path[0])
    swag = SWAG(network)
    for flat in path[1][part]:
        network.load_state_dict(swag.weights.layout.unflatten(flat), strict=False)
        swag.collect()
    return swag


def _short_path(experiment: Experiment, rows: int, rate: float, seed: int) -> Path:
    recipe = replace(experiment.recipe, architecture="small_mlp", lr=rate)
    data = replace(experiment.data, train=experiment.data.train[:rows])
    training = Training(recipe, data, seed, experiment.device)
    last = WARM_UP + 2 * WINDOW * EVERY
    steps = training.steps(last, rate, (0, 1))
    due = islice(steps, WARM_UP, last, EVERY)
    parameters = list(training.network.parameters())
    return training.network, [nn.utils.parameters_to_vector(parameters).detach() for _ in due]


def _half(experiment: Experiment, number: int) -> list:
    """The first half of the validation rows makes every choice, and the second scores it."""
    size = len(experiment.data.validation) // 2
    return experiment.data.batches(experiment.data.validation[number * size :][:size])


def _options(experiment: Experiment) -> dict:
    return {
        "num_samples": DRAWS,
        "generator": experiment.generator(0),
        "antithetic": True,
    }


def _nll(experiment: Experiment, posterior: Tunable, half: int = 1) -> float:
    return predict(posterior, _half(experiment, half), **_options(experiment)).nll
