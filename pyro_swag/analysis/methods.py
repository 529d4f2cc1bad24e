"""What `compare`, `to_arviz` and the plots need from a guide, an MCMC run or a dict of samples."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from pyro.infer import MCMC
from torch import Tensor, nn

from ..core.errors import NotFittedError, SWAGError
from ..fitting.result import ChainDraws
from ..guides.fast_predictive import LatentSource, fitted_params_of
from ..guides.flat_guide import FlatGuide
from ..models.calls import Call
from ..models.sites import Model, unblocked
from ..networks.posterior import NetworkPosterior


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
    about = {"estimator": label, "check": check}
    if isinstance(method, MCMC):
        return about | {"source": "chains"}
    if hasattr(method, "members") or getattr(method, "num_restarts", 0):
        return about | {"source": "mixture"}
    return about | {"source": method.result.source} if isinstance(method, FlatGuide) else about


def has_chains(method: Any) -> bool:
    return isinstance(method, MCMC) or _chain_draws(method) is not None


def chains_of(method: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Equally likely draws by site, and the sampler's statistics, both as (chains, draws, ...)."""
    if (chains := _chain_draws(method)) is None:
        return method.get_samples(group_by_chain=True), {}
    places = _in_proportion(chains)
    stats = {name: stat[places] for name, stat in chains.stats.items()}
    return method.latents.constrain(chains.draws[places]), stats


def samples_of(method: Any, most: int | None = None) -> Mapping[str, Tensor] | None:
    """The draws of a method that has a fixed set, thinned evenly to at most `most`."""
    if has_chains(method):
        method = {name: draws.flatten(0, 1) for name, draws in chains_of(method)[0].items()}
    if not isinstance(method, Mapping):
        return None
    counts = {len(draws) for draws in method.values()}
    if len(counts) != 1 or 0 in counts:
        raise SWAGError("A dict of samples must have equally many draws of each site, draws first.")
    if most is None or (count := counts.pop()) <= most:
        return method
    rows = [number * count // most for number in range(most)]
    return {name: draws[rows] for name, draws in method.items()}


@contextmanager
def drawing(method: Any, call: Call, count: int) -> Iterator[tuple[LatentSource, int]]:
    """A source of at most `count` draws, and their number, while the model has its fitted state."""
    with fitted_params_of(method, call):
        samples = samples_of(method, count)
        if samples is None:
            yield LatentSource(method, call), count
        else:
            yield LatentSource(samples, call), len(next(iter(samples.values())))


def _chain_draws(method: Any) -> ChainDraws | None:
    if getattr(method, "draws", None) is not None and not hasattr(method, "result"):
        return ChainDraws(method.draws, method.sample_stats)
    return getattr(getattr(method, "result", None), "chains", None)


def _in_proportion(chains: ChainDraws) -> tuple[Tensor, Tensor]:
    """Indices that interleave one chain from each mode, each thinned to its mode's weight."""
    size, length = chains.by_mode[0].shape[:2]
    places = sorted(
        ((number + 0.5) / count, mode * size, number * length // count)
        for mode, weight in enumerate(chains.weights)
        for count in [round(length * weight / max(chains.weights))]
        for number in range(count)
    )
    first_chain, draw = torch.tensor([place[1:] for place in places], device="cpu").T
    return first_chain + torch.arange(size, device="cpu")[:, None], draw
