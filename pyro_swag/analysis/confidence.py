"""Frequentist confidence intervals for the averaged SGD iterate.

The average is asymptotically normal about the true coefficients, with the sandwich covariance
A⁻¹CA⁻¹/n for Hessian A and per-example gradient covariance C. Chen, Lee, Tong and Zhang
(arXiv:1610.08637) estimate it by plugging in A and C, or by batch means of the iterates.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..core.errors import (
    DivergenceError,
    ModelError,
    SWAGError,
    check_choice,
    check_count,
    check_probability,
)
from ..core.gaussian import spawn_generator
from ..core.linalg import precise
from ..core.threads import one_at_a_time
from ..fitting.monitor import Monitor
from ..fitting.statistical import highest_mode
from ..models.calls import Call
from ..models.log_joint import declared_scale
from ..models.sites import (
    Latents,
    Model,
    init_near_prior,
    is_data,
    is_elementwise,
    sample_sites,
    scored_shape,
    unblocked,
)
from ..models.target import Target, check_point

_BATCH_SHARE = 0.2
_STEPS_TO_FORGET = 20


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
        from scipy import stats

        covariance = self.covariances[check_choice("method", method, self.covariances)]
        law = stats.norm() if method == "plug_in" else stats.t(self.num_batches - 1)
        reach = (
            float(law.ppf(0.5 + check_probability("level", level) / 2))
            * covariance.diagonal().sqrt()
        )
        below, above = (self.latents.constrain(self.flat_estimate + s) for s in (-reach, reach))
        return {
            name: (below[name].minimum(above[name]), below[name].maximum(above[name]))
            for name, site in self.latents.sites.items()
            if is_elementwise(site.support)
        }


@one_at_a_time()
def confidence_intervals(
    model: Model,
    *args: Any,
    num_batches: int = 40,
    init_loc_fn: Callable = init_near_prior,
    progress: bool = True,
    **kwargs: Any,
) -> ConfidenceIntervals:
    """Run averaged SGD on independent observations, and estimate its sandwich covariance.

    The intervals stay valid when the likelihood is wrong, as under unequal noise, where a
    posterior's do not. Priors act as penalties: the intervals are for the penalised estimate,
    and make no allowance for its bias.

    Args:
        args: The model's arguments, with all the rows. So are other keywords.
        num_batches: How many stretches of the run the batch means come from.
    """
    check_count("num_batches", num_batches, 2)
    target = Target.of(unblocked(model), init_loc_fn, args, kwargs)
    target.check_hessian_size()
    if target.data.arguments.is_loader or target.data.is_random:
        raise SWAGError(
            "Batch means need minibatches that are drawn independently. Pass all the rows at once, "
            "and subsample, if at all, with pyro.plate(subsample_size=...)."
        )
    if target.params_size or target.log_joint.is_enumerated:
        raise ModelError(
            "Confidence intervals need a model without pyro.param or enumerated sites."
        )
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
        calls, noise_ratio = _minibatches(target, mode)
        means, length = _batch_means(target, calls, mode, bread, noise_ratio, num_batches, monitor)
        estimate = means.mean(0).to(mode)
        scores = _scores(target, estimate)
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


def _data_sites(target: Target, point: Tensor, call: Call) -> list[dict[str, Any]]:
    trace = target.trace(point, target.params, call)
    sites = list(filter(is_data, sample_sites(trace)))
    if len({scored_shape(site) for site in sites}) != 1 or len(scored_shape(sites[0])) != 1:
        raise ModelError(
            "Confidence intervals need one log probability for each independent row. Put the "
            "observed sites in one plate, with to_event() on any further dimensions."
        )
    return sites


def _minibatches(target: Target, point: Tensor) -> tuple[Iterator[Call], float]:
    """Independent minibatches, and their gradient's variance relative to Σ gᵢgᵢᵀ: N/B − 1."""
    call = next(target.data.stream())
    sites = _data_sites(target, point, call)
    if target.data.is_minibatch:
        return target.data.stream(), declared_scale(sites[0]) - 1
    names, rows = [site["name"] for site in sites], scored_shape(sites[0])[0]
    size = max(1, round(_BATCH_SHARE * rows))

    def draw() -> Call:
        chosen = torch.randperm(rows, device=point.device) < size
        return replace(
            call, masks=dict.fromkeys(names, chosen), scales=dict.fromkeys(names, rows / size)
        )

    return iter(draw, None), rows / size - 1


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
    length = math.ceil(_STEPS_TO_FORGET / rate)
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


def _scores(target: Target, point: Tensor) -> Tensor:
    """Each row's log-likelihood gradient, by one backward pass for each coefficient."""
    parts = []
    for call in target.data.epoch:
        with torch.enable_grad():
            variable = point.detach().requires_grad_()
            sites = _data_sites(target, variable, call)
            terms = torch.stack([_weighted_log_prob(site, target, call) for site in sites]).sum(0)
            weights = torch.ones_like(terms, requires_grad=True)
            (total,) = torch.autograd.grad(terms @ weights, variable, create_graph=True)
            columns = [torch.autograd.grad(entry, weights, retain_graph=True)[0] for entry in total]
        valid = call.masks.get(sites[0]["name"], slice(None))
        parts.append(precise(torch.stack(columns, dim=1))[valid])
    return torch.cat(parts)


def _weighted_log_prob(site: dict[str, Any], target: Target, call: Call) -> Tensor:
    weight = site["scale"] * call.weight / target.log_joint.overall_scale
    log_prob = site["fn"].log_prob(site["value"]) * weight
    return log_prob if site["mask"] is None else log_prob.where(torch.as_tensor(site["mask"]), 0.0)
