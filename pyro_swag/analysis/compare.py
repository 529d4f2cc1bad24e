"""One table of scores for any set of guides and network posteriors."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, SequentialSampler

from ..core.errors import ModelError, SWAGError, check_count, warn
from ..core.loaders import is_loader
from ..core.threads import one_at_a_time
from ..guides.fast_predictive import LatentSource, fitted_params_of, served
from ..guides.lift import NetworkModel
from ..models.architecture import is_network
from ..models.calls import Arguments
from ..models.initialization import init_near_prior
from ..models.sites import Model, init_to_known
from ..models.target import Target
from ..networks.posterior import NetworkPosterior
from ..networks.predict import predict
from .guide_scores import held_out
from .network_scores import held_out_of
from .posterior_scores import (
    FEWEST_TAIL_DRAWS,
    importance_scores,
    loo_scores,
    reference_scores,
    reported,
)
from .scores import HeldOut, standard_error
from .site_draws import has_chains, latents_of, model_of

#: Draws for held-out scores. Each draw of a network is a pass over the data, so it gets the number
#: of Maddox et al. (2019).
GUIDE_DRAWS, NETWORK_DRAWS = 1000, 30
#: A Pyro network counts as such from this many weights. A smaller one is as quick as any model.
LARGE_NETWORK = 1000

if TYPE_CHECKING:
    from pandas import DataFrame

#: A model's positional arguments and its keywords.
Given = tuple[tuple, dict[str, Any]]
_COLUMNS = (
    "estimator log_density log_density_se log_density_gap log_density_gap_se nll rmse rmse_se "
    "accuracy accuracy_se brier ece coverage calibration_error elpd_loo elpd_loo_se loo_max_k "
    "elbo elbo_se pareto_k mean_error sd_ratio_min sd_ratio_max fit_seconds"
)


@one_at_a_time()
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
    """Score guides, MCMC runs and network posteriors, in a table with one row for each.

    A column that ends in ``_se`` is the standard error of the one before it. Columns that apply
    to no row are left out.

    - ``estimator``: what the method is; it tells calibrated SWAG from the published estimator.
    - ``log_density``: the mean log predictive density of a held-out observation. ``nll`` is minus
      that, and ``log_density_gap`` is how far it falls short of the best row's.
    - ``rmse``, or ``accuracy`` and ``brier`` for labels.
    - ``coverage`` of the 95% interval and ``calibration_error``, the mean gap from nominal
      coverage over all levels; or ``ece`` for labels.
    - ``elpd_loo`` and its worst Pareto k̂, ``loo_max_k``, with `train`.
    - ``elbo`` and ``pareto_k``: how close a guide is to the posterior. They are computed on
      `train`, or else are those that its fit recorded.
    - ``mean_error``, the worst error of a mean in reference sds, and the range of the ratios of
      sds, ``sd_ratio_min`` and ``sd_ratio_max``, with `reference`.
    - ``fit_seconds``.

    Args:
        methods: By name, or as a list.
        args: The model's held-out arguments, observations included, or one loader of them. So
            are other keywords, except that those of `predict` go to network posteriors. With
            `train`, they may be left out.
        num_samples: Draws for each method: by default 1,000, and 30 for a network posterior or
            for a Pyro network of over 1,000 weights. k̂ and PSIS-LOO need at least 100.
        model: Needed only for guides that are plain functions.
        train: The training arguments, as a tuple, a dict of keywords or a loader.
        reference: An `MCMC` run or a corrected guide, which also gets a row, or a dict of samples.
        fit_seconds: Times, by name, for methods that you fitted in your own loop.
    """
    import pandas

    named = _by_name(methods)
    if has_chains(reference) and all(method is not reference for method in named.values()):
        named["reference"] = reference
    if num_samples is not None:
        check_count("num_samples", num_samples)
    is_network_row = [isinstance(method, NetworkPosterior) for method in named.values()]
    is_mixed = any(is_network_row) and not all(is_network_row)
    rows, scored = {}, {}
    row: dict[str, float]
    result: HeldOut | None
    for name, method in named.items():
        if isinstance(method, NetworkPosterior):
            options = _keywords(predict, kwargs) if is_mixed else kwargs
            row, result = {}, _network_held_out(method, args, options, num_samples)
        else:
            own_model = model_of(method, model)
            test = args, _for_model(own_model, kwargs) if is_mixed else kwargs
            row, result = _guide_row(method, own_model, test, train, reference, num_samples)
        if result is not None:
            row.update(result.scores(), **result.standard_errors())
            scored[name] = result.log_density.detach().cpu().double()
        seconds = (fit_seconds or {}).get(name, getattr(method, "fit_seconds", None))
        rows[name] = {**row, "estimator": _label(method), "fit_seconds": seconds}
    for name, gaps in _gaps(scored, args).items():
        rows[name].update(gaps)
    table = pandas.DataFrame.from_dict(rows, orient="index").rename_axis("method")
    columns = [
        c for c in _COLUMNS.split() if c in table and (table[c].notna().any() or c == "fit_seconds")
    ]
    return table[columns].astype(dict.fromkeys(columns[1:], float))


def _network_held_out(method: Any, args: tuple, options: Any, count: int | None) -> HeldOut:
    if not args:
        raise SWAGError(
            f"A {type(method).__name__} is scored on held-out data, so pass those after the "
            "methods. To score it on train= alone, make it a guide with lift()."
        )
    inputs = args[0] if len(args) == 1 else args
    return held_out_of(predict(method, inputs, num_samples=count or NETWORK_DRAWS, **options))


def _guide_row(
    method: Any, model: Model, test: Given, train: Any, reference: Any, count: int | None
) -> tuple[dict[str, float], HeldOut | None]:
    training = None if train is None else _as_given(train)
    # A model with no arguments holds its own data, and is scored on those.
    is_tested = any(test) or training is None or not any(training)
    arguments = Arguments(model, *(test if is_tested or training is None else training))
    row, result, latents = reported(method), None, latents_of(method)
    call = arguments.first()
    with fitted_params_of(method, call):
        example = LatentSource(latents, call).example
        params = getattr(getattr(method, "fitted_params", None), "values", {})
        size = sum(tensor.numel() for tensor in (*example.values(), *params.values()))
        may_be_costly = count is None and size > LARGE_NETWORK
        is_weighed = training is not None and not isinstance(latents, Mapping)
        target = None
        if is_weighed or may_be_costly:
            # A model with local or discrete latents has no flat target, but can still be scored.
            with suppress(ModelError):
                start = init_to_known(example, init_near_prior)
                target = Target.of(served(model, method), start, *(training or test))
        if may_be_costly and (isinstance(model, NetworkModel) or (target and is_network(target))):
            count = NETWORK_DRAWS
        count = count or GUIDE_DRAWS
        if is_weighed and target is not None:
            row = importance_scores(method, target, next(target.data.stream()), count)
    if is_tested:
        result = held_out(method, model, arguments, count)
    if training is not None and (count >= FEWEST_TAIL_DRAWS or isinstance(latents, Mapping)):
        row.update(loo_scores(method, model, training, count))
    if reference is not None:
        row.update(reference_scores(reference, method, call, count))
    return row, result


def _gaps(densities: dict[str, Any], args: tuple) -> dict[str, dict[str, float]]:
    """Each row's shortfall from the best. Paired by observation, its error is far smaller."""
    counts = {name: len(density) for name, density in densities.items()}
    if len(set(counts.values())) > 1:
        warn(
            f"The methods score different numbers of observations, {counts}, so their log "
            "densities cannot be compared. One model probably scores a row's outputs together, "
            "with to_event(), where another scores them one by one."
        )
    if len(counts) < 2 or len(set(counts.values())) > 1:
        return {}
    best = max(densities.values(), key=lambda density: density.mean().nan_to_num(-1e300))
    is_paired = len(args) != 1 or _has_fixed_order(args[0])
    return {
        name: {
            "log_density_gap": (best - density).mean().item(),
            **({"log_density_gap_se": standard_error(best - density)} if is_paired else {}),
        }
        for name, density in densities.items()
    }


def _has_fixed_order(data: Any) -> bool:
    if isinstance(data, DataLoader):
        return isinstance(getattr(data.batch_sampler, "sampler", None), SequentialSampler)
    return isinstance(data, list | tuple) or not is_loader(data, lambda _: True)


def _as_given(train: Any) -> Given:
    if isinstance(train, Mapping):
        return (), dict(train)
    return (train if isinstance(train, tuple) else (train,)), {}


def _keywords(function: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the function names."""
    named = inspect.signature(getattr(function, "forward", function)).parameters
    return {name: value for name, value in kwargs.items() if name in named}


def _for_model(model: Model, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    others = _keywords(predict, kwargs).keys() - _keywords(model, kwargs).keys()
    return {name: value for name, value in kwargs.items() if name not in others}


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
