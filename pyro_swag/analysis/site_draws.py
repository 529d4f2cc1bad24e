"""Running a model over posterior draws and all its data, and collecting each site's values."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyro
import torch
from pyro import distributions as dist
from pyro import poutine
from pyro.infer import MCMC
from torch import Tensor

from ..core.errors import ModelError, SWAGError
from ..models.calls import Arguments, Call
from ..models.data import drawn_plates, row_blocks
from ..models.log_joint import Bind, trace_at
from ..models.sites import (
    Message,
    Model,
    check_not_broadcast,
    is_data,
    is_derived,
    sample_sites,
    scored_shape,
    unblocked,
)
from ..models.vectorize import DrawMapper, Values
from ..networks.posterior import NetworkPosterior

#: Gives the tensors to collect from one site, by label.
Reader = Callable[[Message], Mapping[str, Tensor]]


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


def latents_of(method: Any) -> Any:
    """What `LatentSource` draws from: an MCMC run's samples, or else the guide itself."""
    return method.get_samples() if isinstance(method, MCMC) else method


def replicate(site: Message) -> Tensor:
    """A new draw of an observed site."""
    return pyro.sample(f"{site['name']} replicate", site["fn"].expand(scored_shape(site)))


def counted(site: Message) -> Tensor:
    """Which entries of an observed site are not masked."""
    mask = torch.ones(scored_shape(site), dtype=torch.bool, device=site["value"].device)
    masks = [
        site["mask"],
        site["fn"]._mask if isinstance(site["fn"], dist.MaskedDistribution) else None,
    ]
    for part in masks:
        mask = mask if part is None else mask & part
    return mask


def log_likelihood(site: Message) -> Tensor:
    """Pointwise and unscaled; zero where masked."""
    return site["fn"].log_prob(site["value"]).where(counted(site), 0.0)


@dataclass(frozen=True)
class _Part:
    """A call, and how many of its rows are not padding."""

    call: Call
    rows: int | None = None


class SiteDraws:
    """The model's sites over all its data, whether in one call, a subsampled plate or a loader.

    Attributes:
        sites: One trace's sites by name, for their kinds, plates and shapes.
    """

    def __init__(self, model: Model, arguments: Arguments, example: Values) -> None:
        self.model, self.example = model, example
        calls = list(arguments)
        self.sites = {site["name"]: site for site in sample_sites(self._trace(calls[0]))}
        for site in filter(is_data, self.sites.values()):
            check_not_broadcast(site)
        self._plate: str | None = None
        self._parts = [_Part(call) for call in calls]
        plates = drawn_plates(self._trace, calls[0])
        if len(plates) > 1 or (plates and len(calls) > 1):
            raise ModelError(
                "The model subsamples in more than one way, so its rows cannot be lined up. Pass "
                "model=, with a version of it that does not subsample."
            )
        if plates:
            self._plate = plates[0]["name"]
            self._parts = [
                _Part(replace(calls[0], indices={self._plate: indices}), int(valid.sum()))
                for indices, valid in row_blocks(plates[0], shuffle=False)
            ]

    def collect(self, read: Reader, draws: Values, count: int) -> dict[tuple[str, str], Tensor]:
        """What `read` gives for each site, keyed by (label, site), with the draws first."""
        pieces: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
        for part in self._parts:

            def program(values: Values, call: Call = part.call) -> Values:
                bound = Bind(values, call, strict=False)(self.model)
                trace = poutine.trace(bound).get_trace(*call.args, **call.kwargs)
                return {
                    (label, site["name"]): tensor
                    for site in sample_sites(trace)
                    for label, tensor in read(site).items()
                }

            mapper = DrawMapper(program, self.example)
            results = mapper(count, lambda rows: {name: v[rows] for name, v in draws.items()})
            for key, tensor in results.items():
                axis = self._row_axis(key[1])
                if axis is not None and part.rows is not None:
                    tensor = tensor.narrow(axis, 0, part.rows)  # Without the padding.
                pieces[key].append(tensor)
        return {
            key: whole for key in pieces if (whole := self._joined(key[1], pieces[key])) is not None
        }

    def fixed(self, read: Reader) -> dict[tuple[str, str], Tensor]:
        """The same for values that no draw changes, without a dimension for draws."""
        one = {name: value[None] for name, value in self.example.items()}
        return {key: tensor[0] for key, tensor in self.collect(read, one, 1).items()}

    def plate_names(self, name: str) -> list[str | None]:
        """The plate, if any, along each dimension of a site's value."""
        site = self.sites[name]
        shape, event_dim = site["value"].shape, len(site["fn"].event_shape)
        names: list[str | None] = [None] * len(shape)
        frames = [frame for frame in site["cond_indep_stack"] if frame.vectorized]
        if is_derived(site) and event_dim == len(shape):
            # By default pyro.deterministic counts its plates' dimensions as event dimensions.
            event_dim = max(0, len(shape) + min((frame.dim for frame in frames), default=0))
        for frame in frames:
            axis = len(shape) - event_dim + frame.dim
            if 0 <= axis < len(shape) and shape[axis] == frame.size:
                names[axis] = frame.name
        return names

    def _row_axis(self, name: str) -> int | None:
        """The dimension, counting the draws', along which the parts of a site join."""
        if len(self._parts) == 1 or name not in self.sites:
            return None
        if self._plate is None:
            rows = self._parts[0].call.rows
            shape = list(self.sites[name]["value"].shape)
            return 1 + shape.index(rows) if rows in shape and name not in self.example else None
        names = self.plate_names(name)
        return 1 + names.index(self._plate) if self._plate in names else None

    def _joined(self, name: str, pieces: list[Tensor]) -> Tensor | None:
        axis = self._row_axis(name)
        if axis is not None and axis < pieces[0].dim():
            return torch.cat(pieces, dim=axis)
        if axis is not None:  # One log probability for each whole batch.
            return torch.stack(pieces, dim=1)
        is_shared = all(
            p.shape == pieces[0].shape and torch.equal(p, pieces[0]) for p in pieces[1:]
        )
        # A value that changes with the batch, but has no rows, belongs to no whole.
        return (
            pieces[0]
            if is_shared or is_data(self.sites.get(name, {"is_observed": False}))
            else None
        )

    @torch.no_grad()
    def _trace(self, call: Call) -> Any:
        return trace_at(self.model, self.example, call)
