"""Frequentist confidence intervals for the averaged SGD iterate.

The average is asymptotically normal about the true coefficients, with the sandwich covariance
A⁻¹CA⁻¹/n for Hessian A and per-example gradient covariance C. Chen, Lee, Tong and Zhang
(arXiv:1610.08637) estimate it by plugging in A and C, or by batch means of the iterates.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from scipy import stats
from torch import Tensor
from tqdm.auto import tqdm

from ..core.errors import DivergenceError, ModelError, check_choice, check_count, check_probability
from ..core.linalg import precise
from ..core.randomness import spawn_generator
from ..core.threads import one_at_a_time
from ..fitting.monitor import Monitor
from ..fitting.statistical import highest_mode
from ..models.calls import Call
from ..models.log_joint import declared_scale
from ..models.observations import counted, log_likelihood
from ..models.sites import Latents, Message, Model, init_near_prior, is_elementwise, unblocked
from ..models.target import Target, check_point
from .pointwise import evidence, rows_key, why_inseparable

#: A model that does not subsample takes each row into a minibatch with this chance.
BATCH_SHARE = 0.2
#: A stretch is this many times as long as SGD's memory, so that the batch means are independent.
STEPS_TO_FORGET = 20

#: The sites that hold data, by their plates and shape. Those in one group describe the same rows.
Groups = dict[tuple, list[Message]]


@dataclass(frozen=True)
class ConfidenceIntervals:
    """The sampling distribution of the averaged iterate. It is not a posterior, nor a guide.

    Attributes:
        flat_estimate: The average of the iterates, in unconstrained space.
        covariances: Its covariance there, by ``"plug_in"`` and by ``"batch_means"``.
    """

    latents: Latents
    flat_estimate: Tensor
    covariances: dict[str, Tensor]
    num_batches: int

    @property
    def estimate(self) -> dict[str, Tensor]:
        return self.latents.constrain(self.flat_estimate)

    def interval(
        self, level: float = 0.95, method: str = "plug_in"
    ) -> dict[str, tuple[Tensor, Tensor]]:
        """Lower and upper limits by site. Simplex and matrix sites have none, and are left out."""
        covariance = self.covariances[check_choice("method", method, self.covariances)]
        law = stats.norm() if method == "plug_in" else stats.t(self.num_batches - 1)
        quantile = float(law.ppf(0.5 + check_probability("level", level) / 2))
        reach = quantile * covariance.diagonal().sqrt()
        below, above = (self.latents.constrain(self.flat_estimate + s) for s in (-reach, reach))
        names = [name for name, site in self.latents.sites.items() if is_elementwise(site.support)]
        return {n: (below[n].minimum(above[n]), below[n].maximum(above[n])) for n in names}


@one_at_a_time()
def confidence_intervals(
    model: Model,
    *args: Any,
    num_batches: int = 40,
    init_loc_fn: Callable = init_near_prior,
    prior_factors: Collection[str] = (),
    progress: bool = True,
    **kwargs: Any,
) -> ConfidenceIntervals:
    """Run averaged SGD on independent observations, and estimate its sandwich covariance.

    The intervals stay valid when the likelihood is wrong, as under unequal noise, where a
    posterior's do not. Priors act as penalties: the intervals are for the penalised estimate,
    and make no allowance for its bias. Where there are several modes, they describe the highest.

    Args:
        args: The model's arguments, with all the rows. So are other keywords.
        num_batches: How many stretches of the run the batch means come from.
        prior_factors: The `pyro.factor` sites that are penalties. Others count as rows of data.
    """
    check_count("num_batches", num_batches, 2)
    target = Target.of(unblocked(model), init_loc_fn, args, kwargs)
    target.check_hessian_size()
    if target.data.arguments.is_loader or target.data.is_random:
        raise ModelError(
            "Batch means need minibatches that are drawn independently. Pass all the rows at once, "
            "and subsample, if at all, with pyro.plate(subsample_size=...)."
        )
    if target.params_size or target.log_joint.is_enumerated:
        raise ModelError("Confidence intervals need a model with no pyro.param or enumerated site.")
    groups = _row_groups(target, prior_factors)
    with tqdm(disable=not progress) as bar:
        monitor = Monitor(bar)
        mode, params, is_reached = highest_mode(target, spawn_generator(), monitor)
        root, failed = torch.linalg.cholesky_ex(target.hessian(mode, params))
        if failed or not is_reached:
            raise DivergenceError(
                "No isolated optimum was found, so the coefficients are not identified. Drop "
                "redundant ones, or give them a prior."
            )
        bread = torch.cholesky_inverse(root)
        calls, noise_ratio = _minibatches(target, groups)
        means, length = _batch_means(target, calls, mode, bread, noise_ratio, num_batches, monitor)
        estimate = means.mean(0).to(mode)
        scores = _scores(target, estimate, groups)
    check_point(target, estimate)
    scores = scores - scores.mean(0)
    # Minibatch noise is noise_ratio times that of the data, and the run's own share is added on.
    inflation = 1 + noise_ratio / (length * num_batches)
    covariances = {
        "plug_in": bread @ scores.T @ scores @ bread * inflation,
        "batch_means": torch.atleast_2d(means.T.cov()) * length / noise_ratio * inflation,
    }
    covariances = {name: matrix.to(mode) for name, matrix in covariances.items()}
    return ConfidenceIntervals(target.latents, estimate, covariances, num_batches)


def _row_groups(target: Target, prior_factors: Collection[str]) -> Groups:
    trace = target.trace(target.start, target.params, next(target.data.stream()))
    sites = {name: trace.nodes[name] for name in trace.observation_nodes}
    observed, groups = [sites[name] for name in evidence(sites, prior_factors)], defaultdict(list)
    for site in observed:
        groups[rows_key(site)].append(site)
    if why := why_inseparable(observed):
        raise ModelError(why)
    if {len(shape) for _, shape in groups} != {1}:
        raise ModelError(
            "Confidence intervals need one log probability for each independent row. Put the "
            "observed sites in a plate, with to_event() on any further dimensions."
        )
    if len(groups) > 1 and target.data.is_minibatch:
        raise ModelError("The model has rows in several plates. Call it without subsampling.")
    return groups


def _minibatches(target: Target, groups: Groups) -> tuple[Iterator[Call], float]:
    """Independent minibatches, and their gradient's variance relative to Σ gᵢgᵢᵀ: N/B − 1."""
    if target.data.is_minibatch:
        return target.data.stream(), declared_scale(next(iter(groups.values()))[0]) - 1
    call = next(target.data.stream())

    def draw() -> Call:
        masks: dict[str, Tensor] = {}
        for (_, shape), sites in groups.items():
            chosen = torch.rand(shape, device=target.start.device) < BATCH_SHARE
            masks |= {site["name"]: chosen for site in sites}
        return replace(call, masks=masks, scales=dict.fromkeys(masks, 1 / BATCH_SHARE))

    return iter(draw, None), 1 / BATCH_SHARE - 1


@torch.no_grad()
def _batch_means(
    target: Target,
    calls: Iterator[Call],
    start: Tensor,
    inverse_hessian: Tensor,
    noise_ratio: float,
    num_batches: int,
    monitor: Monitor,
) -> tuple[Tensor, int]:
    """The iterates' mean over each stretch of preconditioned SGD, and the stretches' length."""
    rate = min(0.5, 2 / noise_ratio)
    length = math.ceil(STEPS_TO_FORGET / rate)
    point, means = precise(start).clone(), inverse_hessian.new_zeros(num_batches, len(start))
    monitor.begin("averaging", num_batches)
    for mean in means:
        for _ in range(length):
            gradient = target.gradient(point.to(start), target.params, next(calls))
            point.addmv_(inverse_hessian, gradient.to(point), alpha=-rate)
            mean.add_(point, alpha=1 / length)
        monitor.advance()
    if not means.isfinite().all():
        raise DivergenceError("SGD diverged: the data are too few for this many coefficients.")
    return means, length


def _scores(target: Target, point: Tensor, groups: Groups) -> Tensor:
    """Each row's log-likelihood gradient, by one backward pass for each coefficient."""
    parts = []
    for call in target.data.epoch:
        with torch.enable_grad():
            variable = point.detach().requires_grad_()
            nodes = target.trace(variable, target.params, call).nodes
            sites = [[nodes[site["name"]] for site in group] for group in groups.values()]
            terms = [torch.stack([log_likelihood(s) * s["scale"] for s in g]).sum(0) for g in sites]
            weights = torch.ones_like(torch.cat(terms), requires_grad=True)
            (total,) = torch.autograd.grad(torch.cat(terms) @ weights, variable, create_graph=True)
            columns = [torch.autograd.grad(entry, weights, retain_graph=True)[0] for entry in total]
        valid = torch.cat([torch.stack([*map(counted, group)]).any(0) for group in sites])
        parts.append(precise(torch.stack(columns, dim=1))[valid] * call.weight)
    return torch.cat(parts) / target.log_joint.overall_scale
