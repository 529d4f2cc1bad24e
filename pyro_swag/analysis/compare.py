"""One table of scores for any set of guides and network posteriors."""

import inspect
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ..core.errors import ModelError, SWAGError, warn
from ..core.loaders import is_loader, misstatement, with_batches
from ..core.threads import one_at_a_time
from ..fitting.importance import pareto_k
from ..guides.fast_predictive import fitted_params_of, log_ratios, schema_of, served
from ..models.architecture import is_network
from ..models.calls import Arguments, Call
from ..models.sites import Model, init_near_prior, init_to_known
from ..models.target import Target
from ..networks.posterior import NetworkPosterior
from ..predicting.lift import NetworkModel
from ..predicting.predict import check_draws, predict
from .arviz_versions import stacking_weights
from .methods import as_given, check_fitted, describe, draws_of, has_chains, model_of, samples_of
from .pointwise import Pointwise, leave_one_out
from .scores import guide_scores, network_scores, standard_error
from .site_draws import SiteDraws

if TYPE_CHECKING:
    from pandas import DataFrame

#: Each draw of a network is a pass over the data, so it gets the number of Maddox et al. (2019).
GUIDE_DRAWS, NETWORK_DRAWS = 1000, 30
#: A Pyro network counts as such from this many weights. A smaller one is as quick as any model.
LARGE_NETWORK = 1000
#: With fewer draws than this, a tail has too few points for k̂ and PSIS-LOO (Vehtari et al., 2024).
FEWEST_TAIL_DRAWS = 100
#: The Monte Carlo error of a total over the training rows does not grow with their number. So many
#: rows get only enough draws for this many log-likelihoods, but no fewer than the second figure.
TRAINING_ELEMENTS, FEWEST_TRAINING_DRAWS = 5_000_000, 200

#: One method's scores by column. Until the table is made, two columns hold a value for each row.
Columns = dict[str, Any]
_NUMBERS = (
    "log_density log_density_se log_density_gap log_density_gap_se nll rmse rmse_se accuracy "
    "accuracy_se brier ece coverage calibration_error elpd_loo elpd_loo_se elpd_loo_gap "
    "elpd_loo_gap_se stacking_weight loo_max_k elbo elbo_se pareto_k mean_error sd_ratio_min "
    "sd_ratio_max fit_seconds"
)


@one_at_a_time()
def compare(
    methods: Mapping[str, Any] | Sequence[Any],
    *args: Any,
    num_samples: int | None = None,
    model: Model | None = None,
    train: Any = None,
    reference: Any = None,
    prior_factors: Collection[str] = (),
    fit_seconds: Mapping[str, float] | None = None,
    **kwargs: Any,
) -> "DataFrame":
    """Score guides, MCMC runs and network posteriors, in a table with one row for each.

    A column that ends in ``_se`` is the standard error of the one before it, and one that ends in
    ``_gap`` is the shortfall from the best row. Columns that apply to no row are left out.

    - ``estimator``, ``source`` and ``check``: what the method is, what its draws come from, and
      what is known of its error bars.
    - ``log_density``: the mean log predictive density of a held-out row. ``nll`` is minus that.
    - ``rmse``, ``coverage`` of the 95% interval and ``calibration_error``, the mean gap from
      nominal coverage over all levels; or ``accuracy``, ``brier`` and ``ece`` for labels.
    - ``elpd_loo``, its worst Pareto k̂, ``loo_max_k``, and ``stacking_weight``, with `train`.
    - ``elbo`` and ``pareto_k``: how close a guide is to the posterior. They are computed on
      `train`, or else are those that its fit recorded.
    - ``mean_error``, the worst error of a mean in reference sds, and the range of the ratios of
      sds, ``sd_ratio_min`` and ``sd_ratio_max``, with `reference`.
    - ``fit_seconds``, which includes any Markov chains.

    Args:
        methods: By name, or as a list.
        args: The model's held-out arguments, observations included, or one loader of them. So
            are other keywords, except that those of `predict` go to network posteriors. With
            `train`, they may be left out.
        num_samples: Draws for each method: by default 1,000, down to 200 on many training rows,
            and 30 for a network of over 1,000 weights. k̂ and PSIS-LOO need at least 100.
        model: Needed only for guides that are plain functions.
        train: The training arguments, as a tuple, a dict of keywords or a loader.
        reference: A dict of samples; or an `MCMC` run or a guide with chains, which gets a row too.
        prior_factors: The names of any `pyro.factor` sites that are part of the prior. Other
            factors count as rows of data.
        fit_seconds: Times, by name, for methods that you fitted in your own loop.
    """
    import pandas

    named, count = _by_name(methods), None if num_samples is None else check_draws(num_samples)
    if has_chains(reference) and all(method is not reference for method in named.values()):
        named["reference"] = reference
    check_fitted(reference, "The reference")
    for name, method in named.items():
        check_fitted(method, f"'{name}'")
    is_mixed = len({isinstance(method, NetworkPosterior) for method in named.values()}) > 1
    options = _keywords(predict, kwargs) if is_mixed else kwargs
    args, is_paired = _in_one_order(args)
    train_args, train_kwargs = as_given(() if train is None else train)
    train_args, is_train_paired = _in_one_order(train_args)
    training, rows = None if train is None else (train_args, train_kwargs), {}
    for name, method in named.items():
        if not isinstance(method, NetworkPosterior):
            own = model_of(method, model)
            others = options.keys() - _keywords(own, kwargs).keys() if is_mixed else ()
            test = args, {key: value for key, value in kwargs.items() if key not in others}
            rows[name] = _score(name, method, own, test, training, reference, count, prior_factors)
        elif args:
            inputs = args[0] if len(args) == 1 else args
            prediction = predict(method, inputs, num_samples=count or NETWORK_DRAWS, **options)
            rows[name] = network_scores(prediction)
        else:
            raise SWAGError(
                f"A {type(method).__name__} is scored on held-out data, so pass those after the "
                "methods. To score it on train= alone, make it a guide with lift()."
            )
        seconds = (fit_seconds or {}).get(name, getattr(method, "fit_seconds", None))
        rows[name] |= {**describe(method), "fit_seconds": seconds}
    _sum_up(rows, "log_density", is_paired)
    _sum_up(rows, "elpd_loo", is_train_paired)
    table = pandas.DataFrame(list(rows.values()), list(rows)).rename_axis("method")
    numbers = table.reindex(columns=_NUMBERS.split()).astype(float)
    numbers = numbers.dropna(axis=1, how="all").assign(fit_seconds=numbers["fit_seconds"])
    return table[["estimator", "source", "check"]].join(numbers)


def _score(
    name: str,
    method: Any,
    model: Model,
    test: tuple[tuple, dict],
    training: tuple[tuple, dict] | None,
    reference: Any,
    asked: int | None,
    prior_factors: Collection[str],
) -> Columns:
    """The columns of a method that has a Pyro model."""
    # A model with no arguments holds its own data, and is scored on those.
    is_tested, schema = any(test) or not any(training or ()), schema_of(method)
    arguments = Arguments(model, *(test if is_tested else training or test), schema)
    call, columns = arguments.first(), _recorded(method)
    with fitted_params_of(method, call):
        example = draws_of(method, call, 1)[0].example
        params = getattr(getattr(method, "fitted_params", None), "values", {})
        size = sum(tensor.numel() for tensor in (*example.values(), *params.values()))
        is_large, target = asked is None and size > LARGE_NETWORK, None
        has_elbo = training is not None and not (has_chains(method) or isinstance(method, Mapping))
        # A model with local or discrete latents has no flat target, but can still be scored.
        with suppress(ModelError):
            if is_large or has_elbo:
                start = init_to_known(example, init_near_prior)
                target = Target.of(served(model, method), start, *(training or test), schema=schema)
        is_costly = is_large and (isinstance(model, NetworkModel) or target and is_network(target))
        count = asked or (NETWORK_DRAWS if is_costly else GUIDE_DRAWS)
        if is_tested:
            rows = Pointwise(SiteDraws(model, arguments, example, method), prior_factors)
            if rows.obstacle is None:
                columns |= guide_scores(rows, *draws_of(method, call, count))
            else:
                warn(f"'{name}' gets no held-out scores. {rows.obstacle}")
        if reference is not None:
            columns |= _reference_scores(reference, method, call, count)
        if training is not None:
            arguments = Arguments(model, *training, schema)
            rows = Pointwise(SiteDraws(model, arguments, example, method), prior_factors)
            affordable = max(FEWEST_TRAINING_DRAWS, TRAINING_ELEMENTS // max(rows.count, 1))
            latents, count = draws_of(method, call, asked or min(count, affordable))
            if has_elbo and target is not None:
                columns |= _importance_scores(method, target, count)
            if rows.loo_obstacle is not None:
                warn(f"'{name}' gets no leave-one-out score. {rows.loo_obstacle}")
            elif count >= FEWEST_TAIL_DRAWS:
                columns |= leave_one_out(rows, latents, count)
    return columns


def _recorded(method: Any) -> Columns:
    """The ELBO and k̂ that a fit recorded, unless they are of a Gaussian that it does not serve."""
    record = None if has_chains(method) else getattr(method, "report", None) or method
    found = {name: getattr(record, name, None) for name in ("elbo", "elbo_se", "pareto_k")}
    return {name: value for name, value in found.items() if isinstance(value, float)}


def _importance_scores(method: Any, target: Target, count: int) -> Columns:
    if (ratios := log_ratios(method, target, next(target.data.stream()), count)) is None:
        return dict.fromkeys(("elbo", "elbo_se", "pareto_k"))
    shape = pareto_k(ratios) if count >= FEWEST_TAIL_DRAWS else None
    return {"elbo": ratios.mean().item(), "elbo_se": standard_error(ratios), "pareto_k": shape}


def _reference_scores(reference: Any, method: Any, call: Call, count: int) -> Columns:
    draws, truth = (
        samples_of(each) or draws_of(each, call, count)[0](slice(0, count))
        for each in (method, reference)
    )
    if not (shared := [name for name in draws if name in truth]):
        raise SWAGError(f"The reference has none of the guide's sites, {list(draws)}.")
    for name in shared:
        if draws[name][0].numel() != truth[name][0].numel():
            raise SWAGError(f"'{name}' has one size in the reference and another in the guide.")
    ours, theirs = (
        torch.cat([source[n].reshape(len(source[n]), -1).cpu().double() for n in shared], dim=1)
        for source in (draws, truth)
    )
    if not (varies := theirs.std(0) > 0).any():
        raise SWAGError("The reference has no spread. Pass an MCMC run or guide.correct(...).")
    ours, theirs = ours[:, varies], theirs[:, varies]
    ratios = ours.std(0) / theirs.std(0)
    shifts = (ours.mean(0) - theirs.mean(0)).abs() / theirs.std(0)
    found = {"mean_error": shifts.max(), "sd_ratio_min": ratios.min(), "sd_ratio_max": ratios.max()}
    return {name: value.item() for name, value in found.items()}


def _sum_up(rows: dict[str, Columns], column: str, is_paired: bool) -> None:
    """Replace pointwise densities by their mean or total, and by its shortfall from the best."""
    densities = {name: row[column] for name, row in rows.items() if column in row}

    def put(name: str, key: str, values: Tensor, has_error: bool = True) -> None:
        scale = len(values) if column == "elpd_loo" else 1
        rows[name][key] = scale * values.mean().item()
        rows[name][f"{key}_se"] = scale * standard_error(values) if has_error else None

    for name, density in densities.items():
        put(name, column, density)
    counts = {name: len(density) for name, density in densities.items()}
    if len(set(counts.values())) > 1:
        warn(
            f"The methods score different numbers of observations, {counts}, so their {column} "
            "cannot be compared. One model probably scores a row's outputs together, with "
            "to_event(), where another scores them one by one."
        )
    elif len(densities) > 1:
        table = torch.stack(list(densities.values()))
        best = table[table.mean(1).nan_to_num(-math.inf).argmax()]
        for name, density in densities.items():
            put(name, f"{column}_gap", best - density, is_paired)
        if column == "elpd_loo" and is_paired and table.isfinite().all():
            for name, weight in zip(densities, stacking_weights(table.numpy()), strict=True):
                rows[name]["stacking_weight"] = weight


def _in_one_order(args: tuple) -> tuple[tuple, bool]:
    """The arguments, with any shuffling fixed; and whether each pass now has the same order."""
    loader: Any = args[0] if len(args) == 1 else None
    is_keyed = type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset)
    if is_keyed and loader.batch_sampler is not None and not misstatement(loader):
        return (with_batches(loader, list(loader.batch_sampler)),), True
    return args, isinstance(loader, list | tuple) or not is_loader(loader, lambda _: True)


def _keywords(function: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the function names."""
    named = inspect.signature(getattr(function, "forward", function)).parameters
    return {name: value for name, value in kwargs.items() if name in named}


def _by_name(methods: Any) -> dict[str, Any]:
    if not isinstance(methods, Mapping | list | tuple) or not methods:
        raise SWAGError("Pass the methods first, by name: compare({'SWAG': guide}, x, y).")
    if isinstance(methods, Mapping):
        return dict(methods)
    labels = [describe(method)["estimator"] for method in methods]
    names = [f"{label} {i}" if labels.count(label) > 1 else label for i, label in enumerate(labels)]
    return dict(zip(names, methods, strict=True))
