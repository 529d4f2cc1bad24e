"""One table of scores for any set of guides and network posteriors."""

import inspect
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from ..core.errors import ModelError, SWAGError, TooLargeError, check_count, warn
from ..core.loaders import is_loader
from ..core.threads import one_at_a_time
from ..fitting.importance import pareto_k
from ..guides.fast_predictive import LatentSource, log_ratios, schema_of, served
from ..models.architecture import is_network
from ..models.calls import Arguments, Call
from ..models.sites import Model, init_near_prior, init_to_known
from ..models.target import Target
from ..networks.posterior import NetworkPosterior
from ..predicting.lift import NetworkModel
from ..predicting.predict import predict
from .arviz_versions import stacking_weights
from .methods import check_fitted, describe, drawing, has_chains, model_of, samples_of
from .rows import Rows, leave_one_out
from .scores import HeldOut, score_rows, standard_error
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
#: More draws than this would take hours, and change no figure in the table.
MOST_DRAWS = 1_000_000

#: A model's positional arguments and its keywords.
Given = tuple[tuple, dict[str, Any]]
_WORDS = ["estimator", "source", "check"]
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

    named = _by_name(methods)
    if has_chains(reference) and all(method is not reference for method in named.values()):
        named["reference"] = reference
    if num_samples is not None and check_count("num_samples", num_samples) > MOST_DRAWS:
        raise TooLargeError(f"num_samples is {num_samples:,}, and the limit is {MOST_DRAWS:,}.")
    check_fitted(reference, "The reference")
    for name, method in named.items():
        check_fitted(method, f"'{name}'")
    is_network_row = [isinstance(method, NetworkPosterior) for method in named.values()]
    is_mixed = any(is_network_row) and not all(is_network_row)
    training = None if train is None else _as_given(train)
    guides = _GuideScorer(training, reference, num_samples, prior_factors)
    scored = {name: _Scored() for name in named}
    for name, method in named.items():
        if isinstance(method, NetworkPosterior):
            options = _keywords(predict, kwargs) if is_mixed else kwargs
            scored[name].add_held_out(_network_held_out(method, args, options, num_samples))
        else:
            own_model = model_of(method, model)
            test = args, _for_model(own_model, kwargs) if is_mixed else kwargs
            scored[name] = guides.score(name, method, own_model, test)
        seconds = (fit_seconds or {}).get(name, getattr(method, "fit_seconds", None))
        scored[name].columns |= {**describe(method), "fit_seconds": seconds}
    _add_gaps(scored, "log_density", _has_fixed_order(args))
    _add_gaps(scored, "elpd_loo", guides.ordered is None or _has_fixed_order(guides.ordered[0]))
    rows = {name: each.columns for name, each in scored.items()}
    table = pandas.DataFrame.from_dict(rows, orient="index").rename_axis("method")
    numbers = [
        c for c in _NUMBERS.split() if c in table and (table[c].notna().any() or c == "fit_seconds")
    ]
    return table[[c for c in _WORDS if c in table] + numbers].astype(dict.fromkeys(numbers, float))


@dataclass
class _Scored:
    """One method's row of the table, and the pointwise densities behind two of its columns."""

    columns: dict[str, Any] = field(default_factory=dict)
    pointwise: dict[str, Tensor] = field(default_factory=dict)

    def add_held_out(self, held_out: HeldOut) -> None:
        self.columns |= held_out.scores()
        self.pointwise["log_density"] = held_out.log_density

    def add_loo(self, densities: Tensor, worst_k: float) -> None:
        error = standard_error(densities) * len(densities)
        self.columns |= {"elpd_loo": densities.sum().item(), "elpd_loo_se": error}
        self.columns["loo_max_k"], self.pointwise["elpd_loo"] = worst_k, densities


class _GuideScorer:
    """Scores each method that has a Pyro model.

    Attributes:
        ordered: The training arguments, in one order for every method if that can be arranged.
    """

    def __init__(
        self, training: Given | None, reference: Any, count: int | None, priors: Collection[str]
    ) -> None:
        self.training, self.reference, self.count, self.priors = training, reference, count, priors
        self.ordered = training and (_unshuffled(training[0]), training[1])

    def score(self, name: str, method: Any, model: Model, test: Given) -> _Scored:
        # A model with no arguments holds its own data, and is scored on those.
        is_tested = any(test) or self.training is None or not any(self.training)
        arguments = Arguments(
            model, *(test if is_tested else self.training or test), schema_of(method)
        )
        call, scored = arguments.first(), _Scored(_reported(method))
        with drawing(method, call, 1) as (source, _):
            example = source.example
            count, target = self._budget(method, model, example, self.training or test)

        def rows_of(arguments: Arguments) -> Rows:
            return Rows(SiteDraws(model, arguments, example, method), self.priors)

        if is_tested:
            with drawing(method, call, count) as (source, available):
                if (rows := rows_of(arguments)).obstacle is None:
                    scored.add_held_out(score_rows(rows, source, available))
                else:
                    warn(f"'{name}' gets no held-out scores. {rows.obstacle}")
        if self.ordered is not None:
            with drawing(method, call, 1):
                rows = rows_of(Arguments(model, *self.ordered, schema_of(method)))
            affordable = max(FEWEST_TRAINING_DRAWS, TRAINING_ELEMENTS // max(rows.count, 1))
            with drawing(method, call, self.count or min(count, affordable)) as (source, available):
                if target is not None and samples_of(method, 1) is None:
                    scored.columns |= _importance_scores(method, target, available)
                if rows.loo_obstacle is not None:
                    warn(f"'{name}' gets no leave-one-out score. {rows.loo_obstacle}")
                elif available >= FEWEST_TAIL_DRAWS and (
                    found := leave_one_out(rows, source, available)
                ):
                    scored.add_loo(*found)
        if self.reference is not None:
            scored.columns |= _reference_scores(self.reference, method, call, count)
        return scored

    def _budget(
        self, method: Any, model: Model, example: Mapping[str, Tensor], given: Given
    ) -> tuple[int, Target | None]:
        """How many draws to take, and the model's flat density if that is needed and exists."""
        params = getattr(getattr(method, "fitted_params", None), "values", {})
        size = sum(tensor.numel() for tensor in (*example.values(), *params.values()))
        may_be_costly = self.count is None and size > LARGE_NETWORK
        target = None
        if may_be_costly or (self.training is not None and samples_of(method, 1) is None):
            # A model with local or discrete latents has no flat target, but can still be scored.
            with suppress(ModelError):
                start = init_to_known(example, init_near_prior)
                target = Target.of(served(model, method), start, *given, schema=schema_of(method))
        if may_be_costly and (isinstance(model, NetworkModel) or (target and is_network(target))):
            return NETWORK_DRAWS, target
        return self.count or GUIDE_DRAWS, target


def _network_held_out(method: Any, args: tuple, options: Any, count: int | None) -> HeldOut:
    if not args:
        raise SWAGError(
            f"A {type(method).__name__} is scored on held-out data, so pass those after the "
            "methods. To score it on train= alone, make it a guide with lift()."
        )
    inputs = args[0] if len(args) == 1 else args
    return HeldOut.of(predict(method, inputs, num_samples=count or NETWORK_DRAWS, **options))


def _reported(method: Any) -> dict[str, Any]:
    """The ELBO and k̂ that a fit recorded, unless they are of a Gaussian that it does not serve."""
    record = None if has_chains(method) else getattr(method, "report", None) or method
    found = {name: getattr(record, name, None) for name in ("elbo", "elbo_se", "pareto_k")}
    return {name: value for name, value in found.items() if isinstance(value, float)}


def _importance_scores(method: Any, target: Target, count: int) -> dict[str, float]:
    scores = dict.fromkeys(("elbo", "elbo_se", "pareto_k"), math.nan)
    ratios = log_ratios(method, target, next(target.data.stream()), count)
    if ratios is not None:
        scores |= {"elbo": ratios.mean().item(), "elbo_se": standard_error(ratios)}
        scores["pareto_k"] = pareto_k(ratios) if count >= FEWEST_TAIL_DRAWS else math.nan
    return scores


def _reference_scores(reference: Any, method: Any, call: Call, count: int) -> dict[str, float]:
    draws, truth = (
        samples_of(each) or LatentSource(each, call)(slice(0, count))
        for each in (method, reference)
    )
    shared = [name for name in draws if name in truth]
    if not shared:
        raise SWAGError(f"The reference has none of the guide's sites, {list(draws)}.")
    for name in shared:
        if draws[name][0].numel() != truth[name][0].numel():
            raise SWAGError(f"'{name}' has one size in the reference and another in the guide.")
    ours, theirs = (
        torch.cat([source[n].reshape(len(source[n]), -1).cpu().double() for n in shared], dim=1)
        for source in (draws, truth)
    )
    varies = theirs.std(0) > 0
    if not varies.any():
        raise SWAGError("The reference has no spread. Pass an MCMC run or guide.correct(...).")
    ours, theirs = ours[:, varies], theirs[:, varies]
    ratios = ours.std(0) / theirs.std(0)
    return {
        "mean_error": ((ours.mean(0) - theirs.mean(0)).abs() / theirs.std(0)).max().item(),
        "sd_ratio_min": ratios.min().item(),
        "sd_ratio_max": ratios.max().item(),
    }


def _add_gaps(scored: dict[str, _Scored], column: str, is_paired: bool) -> None:
    """Each method's shortfall from the best. Paired by row, its error is far smaller."""
    densities = {
        n: each.pointwise[column] for n, each in scored.items() if column in each.pointwise
    }
    counts = {name: len(density) for name, density in densities.items()}
    if len(set(counts.values())) > 1:
        warn(
            f"The methods score different numbers of observations, {counts}, so their {column} "
            "cannot be compared. One model probably scores a row's outputs together, with "
            "to_event(), where another scores them one by one."
        )
    if len(counts) < 2 or len(set(counts.values())) > 1:
        return
    best = max(densities.values(), key=lambda density: density.mean().nan_to_num(-1e300))
    scale = len(best) if column == "elpd_loo" else 1  # One is a total, and the other a mean.
    for name, density in densities.items():
        scored[name].columns[f"{column}_gap"] = scale * (best - density).mean().item()
        if is_paired:
            scored[name].columns[f"{column}_gap_se"] = scale * standard_error(best - density)
    table = torch.stack(list(densities.values()))
    if column == "elpd_loo" and is_paired and table.isfinite().all():
        for name, weight in zip(densities, stacking_weights(table.numpy()), strict=True):
            scored[name].columns["stacking_weight"] = weight


def _has_fixed_order(args: tuple) -> bool:
    if len(args) == 1 and isinstance(args[0], DataLoader):
        return isinstance(getattr(args[0].batch_sampler, "sampler", None), SequentialSampler)
    return (
        len(args) != 1
        or isinstance(args[0], list | tuple)
        or not is_loader(args[0], lambda _: True)
    )


def _unshuffled(args: tuple) -> tuple:
    """The arguments, with a shuffled `DataLoader` replaced by one of its passes."""
    if len(args) == 1 and isinstance(loader := args[0], DataLoader) and not loader.drop_last:
        sampler = getattr(loader.batch_sampler, "sampler", None)
        if type(sampler) is RandomSampler and not sampler.replacement:
            return (list(loader),) if len(sampler) == len(sampler.data_source) else args
    return args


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


def _by_name(methods: Any) -> dict[str, Any]:
    if not isinstance(methods, Mapping | list | tuple) or not methods:
        raise SWAGError(
            "Pass the methods first, as a dict by name: compare({'SWAG': guide}, x, y)."
        )
    if isinstance(methods, Mapping):
        return dict(methods)
    labels = [describe(method)["estimator"] for method in methods]
    names = [f"{label} {i}" if labels.count(label) > 1 else label for i, label in enumerate(labels)]
    return dict(zip(names, methods, strict=True))
