"""What `compare`, `to_arviz` and the plots need from a guide, an MCMC run or a dict of samples."""

from collections.abc import Mapping
from typing import Any

import torch
from pyro.infer import MCMC, autoguide
from torch import Tensor, nn

from ..core.errors import NotFittedError, SWAGError
from ..core.estimators import PUBLISHED_SCALES
from ..fitting.result import ChainDraws
from ..guides.fast_predictive import LatentSource
from ..guides.flat_guide import FlatGuide
from ..models.calls import Call
from ..models.sites import Model, unblocked
from ..networks.posterior import NetworkPosterior

_GAUSSIAN_GUIDES = (
    autoguide.AutoNormal,
    autoguide.AutoDiagonalNormal,
    autoguide.AutoMultivariateNormal,
    autoguide.AutoLowRankMultivariateNormal,
)


def as_given(data: Any) -> tuple[tuple, dict[str, Any]]:
    """A model's arguments and keywords, from a dict, a tuple, or one argument."""
    if isinstance(data, Mapping):
        return (), dict(data)
    return (data if isinstance(data, tuple) else (data,)), {}


def model_of(method: Any, model: Model | None) -> Model:
    """The model that a guide or an MCMC run was made for, unless `model` is given."""
    if isinstance(method, NetworkPosterior):
        raise SWAGError(
            f"A {type(method).__name__} is not a guide. Make one with model, guide = lift(swag, "
            "likelihood); or, for its snapshots, use iterates_to_arviz(swag)."
        )
    if model is None:
        model = method.kernel.model if isinstance(method, MCMC) else getattr(method, "model", None)
    if model is None:
        raise SWAGError(
            f"A {type(method).__name__} does not know its model. If it is a guide, pass model=. "
            "If it is a plain network, use baselines.PointEstimate(net)."
        )
    return unblocked(model)


def check_fitted(method: Any, name: str) -> None:
    """Refuse, before any work and by name, a guide that is unfitted or was interrupted."""
    for part in method.modules() if isinstance(method, nn.Module) else ():
        try:
            if isinstance(part, FlatGuide):
                part.distribution()
        except NotFittedError as error:
            raise NotFittedError(f"{name} is not a posterior. {error}") from None


def describe(method: Any) -> dict[str, str]:
    """The method's name, what its draws come from, and what is known of its error bars."""
    label = getattr(method, "label", None) or getattr(method, "variant_name", type(method).__name__)
    if (report := getattr(method, "report", None)) is not None:
        return {"estimator": label, "source": report.source, "check": report.verdict}
    check = "not converged" if getattr(method, "converged", None) is False else "unchecked"
    return {"estimator": label, "source": _source(method), "check": check}


def _source(method: Any) -> str:
    if isinstance(method, MCMC):
        return "chains"
    if isinstance(method, FlatGuide):
        parts = getattr(method.distribution(), "components", ())
        return "other" if len(parts) == 1 else method.result.source
    if hasattr(method, "members") or getattr(method, "num_restarts", None):
        return "mixture"
    is_published = getattr(method, "variant_name", None) in PUBLISHED_SCALES
    return "gaussian" if is_published or isinstance(method, _GAUSSIAN_GUIDES) else "other"


def has_chains(method: Any) -> bool:
    return bool(method.result.chains) if isinstance(method, FlatGuide) else isinstance(method, MCMC)


def chains_of(method: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Equally likely draws by site, and the sampler's statistics, both as (chains, draws, ...)."""
    if isinstance(method, MCMC):
        return method.get_samples(group_by_chain=True), {}
    chains = method.result.chains
    places = _in_proportion(chains)
    stats = {name: stat[places] for name, stat in chains.stats.items()}
    return method.latents.constrain(chains.draws[places]), stats


def _in_proportion(chains: ChainDraws) -> tuple[Tensor, Tensor]:
    """Indices that interleave one chain from each mode, each thinned to its mode's weight."""
    size, length = chains.by_mode[0].shape[:2]
    generator, parts = torch.Generator("cpu").manual_seed(0), []
    for mode, weight in enumerate(chains.weights):
        count = round(length * weight / max(chains.weights))
        # If the modes took regular turns, any later thinning could keep just one of them.
        times = torch.rand(size, count, generator=generator, device="cpu").sort(dim=1).values
        steps, own = torch.arange(count, device="cpu"), torch.arange(size, device="cpu")[:, None]
        places = times, mode * size + own, steps * length // max(count, 1)
        parts.append(torch.broadcast_tensors(*places))
    times, chain, draw = (torch.cat(each, 1) for each in zip(*parts, strict=True))
    order = times.argsort(dim=1, stable=True)
    return chain.gather(1, order), draw.gather(1, order)


def samples_of(method: Any) -> Mapping[str, Tensor] | None:
    """The draws of a method that has a fixed set of them."""
    if has_chains(method):
        return {name: draws.flatten(0, 1) for name, draws in chains_of(method)[0].items()}
    if not isinstance(method, Mapping):
        return None
    if len(counts := {len(draws) for draws in method.values()}) != 1 or 0 in counts:
        raise SWAGError("A dict of samples must have equally many draws of each site, draws first.")
    return method


def draws_of(method: Any, call: Call, most: int) -> tuple[LatentSource, int]:
    """A source of draws, and their number. A larger fixed set is thinned evenly to `most`."""
    if (samples := samples_of(method)) is None:
        return LatentSource(method, call), most
    total = len(next(iter(samples.values())))
    rows = [number * total // min(most, total) for number in range(min(most, total))]
    return LatentSource({name: draws[rows] for name, draws in samples.items()}, call), len(rows)
