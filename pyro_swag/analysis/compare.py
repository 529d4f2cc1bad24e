"""One table of held-out scores for any set of guides or network posteriors."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from pyro.infer import MCMC

from ..core.checks import check_count
from ..core.errors import SWAGError
from ..guides.fast_predictive import LatentSource
from ..models.calls import Arguments, Call
from ..models.sites import Model
from ..networks.posterior import NetworkPosterior
from ..networks.predict import predict
from . import arviz_versions
from .export import to_arviz
from .guide_scores import held_out
from .network_scores import score_prediction
from .site_draws import latents_of, model_of

if TYPE_CHECKING:
    from pandas import DataFrame

_COLUMNS = (
    "estimator log_density nll rmse accuracy brier ece coverage calibration_error elpd_loo "
    "loo_max_k pareto_k mean_error sd_ratio_min sd_ratio_max fit_seconds"
)


def compare(
    methods: Mapping[str, Any] | Sequence[Any],
    *args: Any,
    num_samples: int | None = None,
    model: Model | None = None,
    train: Any = None,
    reference: Any = None,
    fit_seconds: Mapping[str, float] | None = None,
    **kwargs: Any,
) -> "DataFrame":
    """Score guides, MCMC runs or network posteriors on held-out data, one row for each.

    Columns that apply to no row are left out:

    - ``estimator``: what the method is; it tells calibrated SWAG from the published estimator.
    - ``log_density``: the mean log predictive density of an observation. ``nll`` is minus that.
    - ``rmse``, or ``accuracy`` and ``brier`` for labels.
    - ``coverage`` of the 95% interval and ``calibration_error``, the mean gap from nominal
      coverage over all levels; or ``ece`` for labels.
    - ``elpd_loo`` and its worst Pareto k̂, ``loo_max_k``, with `train`.
    - ``pareto_k``: the k̂ of the guide against the posterior, from its fit report.
    - ``mean_error``, the worst error of a mean in reference sds, and the range of the ratios of
      sds, ``sd_ratio_min`` and ``sd_ratio_max``, with `reference`.
    - ``fit_seconds``.

    Args:
        methods: By name, or as a list.
        args: The model's held-out arguments, observations included, or one loader of them. So
            are other keywords. For network posteriors, the keywords go to `predict`.
        num_samples: Draws for each method: 1,000 from a guide, and 30 for a network.
        model: Needed only for guides that are plain functions.
        train: The training arguments, as a tuple or a loader, for PSIS-LOO.
        reference: An `MCMC` run, or a dict of its samples. A run also gets a row.
        fit_seconds: Times, by name, for methods that you fitted in your own loop.
    """
    import pandas

    named = _by_name(methods)
    if isinstance(reference, MCMC) and all(method is not reference for method in named.values()):
        named["reference"] = reference
    if num_samples is not None:
        check_count("num_samples", num_samples)
    rows = {}
    for name, method in named.items():
        if isinstance(method, NetworkPosterior):
            inputs = args[0] if len(args) == 1 else args
            row = score_prediction(predict(method, inputs, num_samples=num_samples or 30, **kwargs))
        else:
            own_model, count = model_of(method, model), num_samples or 1000
            arguments = Arguments(own_model, args, kwargs)
            row = held_out(method, own_model, arguments, count).scores()
            row["nll"] = -row["log_density"]
            if train is not None:
                row.update(_loo(method, own_model, train, count))
            if reference is not None:
                row.update(_against(latents_of(reference), method, arguments.first(), count))
        rows[name] = {
            **row,
            "estimator": _label(method),
            "pareto_k": getattr(getattr(method, "report", None), "pareto_k", None),
            "fit_seconds": (fit_seconds or {}).get(name, getattr(method, "fit_seconds", None)),
        }
    table = pandas.DataFrame.from_dict(rows, orient="index").rename_axis("method")
    columns = [
        c for c in _COLUMNS.split() if c in table and (table[c].notna().any() or c == "fit_seconds")
    ]
    return table[columns].astype(dict.fromkeys(columns[1:], float))


def _label(method: Any) -> str:
    return getattr(method, "label", None) or getattr(method, "variant_name", type(method).__name__)


def _by_name(methods: Any) -> dict[str, Any]:
    if not isinstance(methods, Mapping | list | tuple) or not methods:
        raise SWAGError(
            "Pass the methods first, as a dict by name: compare({'SWAG': guide}, x, y)."
        )
    if isinstance(methods, Mapping):
        return dict(methods)
    labels = [_label(method) for method in methods]
    names = [f"{label} {i}" if labels.count(label) > 1 else label for i, label in enumerate(labels)]
    return dict(zip(names, methods, strict=True))


def _loo(method: Any, model: Model, train: Any, count: int) -> dict[str, float]:
    args = train if isinstance(train, tuple) else (train,)
    data = to_arviz(method, *args, model=model, num_samples=count, sites=[])
    if "log_likelihood" not in arviz_versions.group_names(data):
        return {}
    scores = data["log_likelihood"]
    if all(np.allclose(scores[name], scores[name][:1, :1].values) for name in scores.data_vars):
        return {}  # A point estimate has no draws to reweight.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Estimated shape parameter")  # It is in the table.
        results = [arviz_versions.loo(data, name) for name in scores.data_vars]
    return {
        "elpd_loo": sum(elpd for elpd, _, _ in results),
        "loo_max_k": max(float(k.max()) for _, _, k in results),
    }


def _against(reference: Mapping, method: Any, call: Call, count: int) -> dict[str, float]:
    latents = latents_of(method)
    rows = slice(0, sys.maxsize if isinstance(latents, Mapping) else count)
    draws = LatentSource(latents, call)(rows)
    shared = [name for name in draws if name in reference]
    if not shared:
        raise SWAGError(f"The reference has none of the guide's sites, {list(draws)}.")
    ours, theirs = (
        torch.cat([source[n].reshape(len(source[n]), -1).cpu().double() for n in shared], dim=1)
        for source in (draws, reference)
    )
    varies = theirs.std(0) > 0
    ours, theirs = ours[:, varies], theirs[:, varies]
    ratios = ours.std(0) / theirs.std(0)
    return {
        "mean_error": ((ours.mean(0) - theirs.mean(0)).abs() / theirs.std(0)).max().item(),
        "sd_ratio_min": ratios.min().item(),
        "sd_ratio_max": ratios.max().item(),
    }
