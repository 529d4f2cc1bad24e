"""Running a model over posterior draws and all its data, and collecting each site's values."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import MCMC
from torch import Tensor

from ..core.errors import ModelError, SWAGError
from ..guides.fast_predictive import served
from ..models.calls import Arguments, Call
from ..models.log_joint import Bind, trace_at
from ..models.modules import kept_buffers
from ..models.observations import counted, counted_entries, full_shape, plate_axes
from ..models.plates import Plate, covering_calls, drawn_plates, enlarged
from ..models.probing import Probe
from ..models.row_sites import Changes, RowSites
from ..models.sites import (
    Message,
    Model,
    check_not_broadcast,
    is_data,
    sample_sites,
    scored_shape,
    unblocked,
)
from ..models.vectorize import DrawMapper, Values
from ..networks.posterior import NetworkPosterior

#: Exports and scores take their draws in chunks of this size, so that the weights of a large
#: network are never all in memory at once.
DRAW_BYTES = 128 << 20

#: Gives the tensors to collect from one site, by label. Their leading dimensions are the site's.
Reader = Callable[[Message], Mapping[str, Tensor]]
#: A label and a site.
Key = tuple[str, str]

_SHARED = "shared"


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
            "If it is a model, pass its observations too. If it is a plain network, "
            "use baselines.PointEstimate(net)."
        )
    return unblocked(model)


def latents_of(method: Any) -> Any:
    """What `LatentSource` draws from: the samples of Markov chains, or else the guide itself."""
    return method.get_samples() if has_chains(method) else method


def has_chains(method: Any) -> bool:
    """Whether `method` is an MCMC run or a corrected guide."""
    return isinstance(method, MCMC) or hasattr(method, "sample_stats")


def replicate(site: Message) -> Tensor:
    """A new draw of an observed site."""
    return pyro.sample(f"{site['name']} replicate", site["fn"].expand(scored_shape(site)))


def read_observations(site: Message) -> dict[str, Tensor]:
    """An observed site's value, and which of its entries and log probabilities count."""
    if not is_data(site):
        return {}
    value = site["value"].expand(full_shape(site))
    return {"value": value, "counted": counted(site), "entries": counted_entries(site)}


def chunks(count: int, one_draw: Iterable[Tensor]) -> Iterator[slice]:
    """Runs of draws that fit in a bounded memory, given the tensors that one draw needs."""
    step = max(1, DRAW_BYTES // max(sum(tensor.nbytes for tensor in one_draw), 1))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


class SiteDraws:
    """The model's sites over all its data, whether in one call, a subsampled plate or a loader.

    Args:
        example: One draw of the latents. Those that it lacks are drawn from the prior.
        guide: Says how a network is to be run.

    Attributes:
        sites: One trace's sites by name, for their kinds, plates and shapes.
    """

    def __init__(self, model: Model, arguments: Arguments, example: Values, guide: Any) -> None:
        self.model, self.example = served(model, guide), example
        #: The axis along which each site's parts join, or None if only their entries can.
        self._axes: Mapping[str, int | None] = {}
        self._flattened: set[Key] = set()
        self._calls = list(arguments)
        trace = self._trace(self._calls[0])
        self.sites = {site["name"]: site for site in sample_sites(trace)}
        devices = (torch.as_tensor(site["value"]).device for site in self.sites.values())
        device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        self._probe = Probe(model, example, device)
        if len(self._calls) > 1:
            self._join_batches(arguments)
        else:
            plates, self._calls[0] = drawn_plates(self._probe, self._calls[0], trace)
            if plates:
                self._cover(list(plates.values()))
        for site in filter(is_data, self.sites.values()):
            check_not_broadcast(site)

    def collect(self, read: Reader, draws: Values, count: int) -> dict[Key, Tensor]:
        """What `read` gives for each site, over all the rows and with the draws first."""
        pieces: dict[Key, list[Tensor]] = defaultdict(list)
        ranks: dict[str, int] = {}
        draws, example = dict(draws), dict(self.example)
        for call in self._calls:

            def program(values: Values, call: Call = call) -> Values:
                bound = Bind(values, call, strict=False)(self.model)
                found = {}
                for site in sample_sites(poutine.trace(bound).get_trace(*call.args, **call.kwargs)):
                    name = site["name"]
                    ranks[name] = len(full_shape(site))
                    found.update({(label, name): tensor for label, tensor in read(site).items()})
                    is_drawn = not site["is_observed"] and name not in values
                    if is_drawn and name not in self._axes and len(self._calls) > 1:
                        found[_SHARED, name] = site["value"]
                return found

            with kept_buffers():
                mapper = DrawMapper(program, example)
                results = mapper(count, lambda rows: {name: v[rows] for name, v in draws.items()})
            for (label, name), tensor in results.items():
                if label == _SHARED:  # Drawn from the prior once, for all the parts.
                    draws[name], example[name] = tensor, tensor[0]
                else:
                    pieces[label, name].append(self._without_padding(tensor, name, call))
        joined = {key: self._joined(key, parts, ranks[key[1]]) for key, parts in pieces.items()}
        return {key: whole for key, whole in joined.items() if whole is not None}

    def fixed(self, read: Reader) -> dict[Key, Tensor]:
        """The same for values that no draw changes, without a dimension for draws."""
        one = {name: value[None] for name, value in self.example.items()}
        return {key: tensor[0] for key, tensor in self.collect(read, one, 1).items()}

    def plate_names(self, key: Key) -> dict[int, str]:
        """The plate along each axis that has one, in what `collect` gave for this key."""
        if key in self._flattened or key[1] not in self.sites:
            return {}
        return {axis: plate for plate, axis in plate_axes(self.sites[key[1]]).items()}

    def _join_batches(self, arguments: Arguments) -> None:
        changes = Changes(self._calls[0])
        for call in self._calls:
            changes.note(call)
        rows = RowSites(self._probe, changes, arguments)
        self._axes, cut = rows.axes, rows.cut
        if cut is not None and rows.is_separable and self._probe.is_at_rest(changes.first):
            observed = (name for name in cut.sites if is_data(self.sites[name]))
            if all(cut.sites[name] < len(scored_shape(self.sites[name])) for name in observed):
                size = max(cut.most_rows, *map(cut.length, self._calls))
                self._calls = list(cut.regroup(self._calls, size))
        self._calls = [replace(call, indices=rows.indices) for call in self._calls]

    def _cover(self, plates: list[Plate]) -> None:
        for name, site in self.sites.items():
            inside = [plate.name for plate in plates if plate.name in plate_axes(site)]
            if inside and name in self.example and not site["is_observed"]:
                raise ModelError(
                    f"'{name}' is a latent inside the subsampled plate '{inside[0]}', so the guide "
                    "has draws of it for only some rows. Call the model without subsampling."
                )
        plates = enlarged(self._probe, self._calls[0], plates)
        # A plate that can be resized is taken whole if another one has to be taken in blocks.
        plates.sort(key=lambda plate: (plate.most_rows is not None, -plate.size))
        main, *others = plates
        if any(plate.most_rows is None for plate in others):
            raise ModelError(
                "The model subsamples in more than one way, so its rows cannot be lined up. Pass "
                "model=, with a version of it that does not subsample."
            )
        plates = [main, *(replace(plate, most_rows=plate.size) for plate in others)]
        self._calls = list(covering_calls(self._calls[0], plates, self._probe.device))
        along = {name: plate_axes(site).get(main.name) for name, site in self.sites.items()}
        self._axes = {name: axis for name, axis in along.items() if axis is not None}

    def _without_padding(self, tensor: Tensor, name: str, call: Call) -> Tensor:
        axis = self._axes.get(name)
        for valid in call.masks.values() if axis is not None else ():
            tensor = tensor.narrow(1 + axis, 0, int(valid.sum()))  # type: ignore[operator]
        return tensor

    def _joined(self, key: Key, pieces: list[Tensor], rank: int) -> Tensor | None:
        first, name = pieces[0], key[1]
        if len(pieces) == 1:
            return first
        if name not in self._axes:
            is_shared = name not in self.sites or is_data(self.sites[name])
            # A value that changes with the batch, but has no rows, belongs to no whole.
            return first if is_shared or all(_is_equal(p, first) for p in pieces[1:]) else None
        axis, rank = self._axes[name], min(rank, first.dim() - 1)
        if axis is not None and axis < rank:
            others = {(piece.shape[: 1 + axis], piece.shape[2 + axis :]) for piece in pieces}
            if len(others) == 1:
                return torch.cat(pieces, 1 + axis)
        # The batches are ragged, or each has one log probability, or their rows have no axis.
        self._flattened.add(key)
        return torch.cat([piece.unsqueeze(1).flatten(1, 1 + rank) for piece in pieces], 1)

    @torch.no_grad()
    def _trace(self, call: Call) -> Any:
        with kept_buffers():
            return trace_at(self.model, self.example, call)


def _is_equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, 0, 0, equal_nan=True)
