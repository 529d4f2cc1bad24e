"""What the options that save time or memory cost in test NLL."""

from functools import partial

import pandas as pd
import torch

from pyro_swag import SWAG, Predictor, predict

from .experiment import Experiment
from .tables import summary

_DTYPES = {"bfloat16 deviations": torch.bfloat16, "float16 deviations": torch.float16}


def report(experiment: Experiment) -> str:
    rows = []
    for seed in experiment.seeds:
        nlls = experiment.cached("shortcuts", (seed,), partial(_nlls, experiment, seed))
        plain = nlls["Independent draws"]
        rows += [{"option": k, "nll": nll, "nll_change": nll - plain} for k, nll in nlls.items()]
    return summary(pd.DataFrame(rows), "option", ["nll", "nll_change"])


def _nlls(experiment: Experiment, seed: int) -> dict[str, float]:
    """Tuned SWAG under each option, all with the same random numbers."""
    swag = experiment.run(seed).swag
    swag.tuning = experiment.fitted("SWAG, tuned", (seed,)).posterior.tuning
    batches = experiment.data.batches(experiment.data.test)

    def options() -> dict:
        draws, generator = experiment.budget.draws, experiment.generator(seed)
        return {"num_samples": draws, "bn_data": experiment.bn_data, "generator": generator}

    nlls = {
        "Independent draws": predict(swag, batches, **options()).nll,
        "Antithetic draws": predict(swag, batches, antithetic=True, **options()).nll,
        "Predictor": Predictor(swag, **options())(batches).nll,
    }
    for name, dtype in _DTYPES.items():
        rounded = SWAG(swag.weights.network, swag.rank, deviation_dtype=dtype)
        rounded.load_state_dict(swag.state_dict())
        assert rounded.moments.rows.dtype == dtype
        nlls[name] = predict(rounded, batches, **options()).nll
    return nlls
