"""Running a model over posterior draws and all its data, and collecting each site's values."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import infer_discrete
from pyro.ops.einsum import torch_log
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..core.errors import ModelError
from ..guides.fast_predictive import served
from ..models.calls import Arguments, Call, is_same
from ..models.contexts import kept_buffers
from ..models.data import all_rows
from ..models.log_joint import Bind
from ..models.observations import counted_entries, full_shape, plate_axes
from ..models.sites import (
    Message,
    Model,
    check_not_broadcast,
    is_data,
    sample_sites,
    scored_shape,
    unwrapped,
)
from ..models.vectorize import DrawMapper, Values

#: A label and a site.
Key = tuple[str, str]
#: Gives the tensors to collect. The leading dimensions of each are those of its site.
Reader = Callable[["ModelAtDraw"], dict[Key, Tensor]]
#: Gives the latents of a run of draws.
DrawSource = Callable[[slice], Values]

#: The results of this many bytes of draws are held at once.
DRAW_BYTES = 16 << 20

_SHARED = "shared"


@dataclass(frozen=True)
class ModelAtDraw:
    """The model on one part of the data, with the latents that one draw gives."""

    model: Model
    call: Call
    values: Values

    @cached_property
    def sites(self) -> dict[str, Message]:
        """Latents that the draw lacks come from their prior."""
        return {site["name"]: site for site in sample_sites(self._trace(self._bound()))}

    def enumerated(self, first_dim: int) -> Any:
        """A trace with every value of the enumerated latents, from `first_dim` leftward."""
        with MappableEnumeration():
            return self._trace(poutine.enum(self._bound(), first_available_dim=first_dim))

    def with_inferred(self, names: list[str], first_dim: int) -> "ModelAtDraw":
        """The same draw, with enumerated latents drawn from their posterior given it."""
        with MappableEnumeration():
            trace = self._trace(infer_discrete(self._bound(), first_available_dim=first_dim))
        inferred = {name: trace.nodes[name]["value"] for name in names}
        return replace(self, values={**self.values, **inferred})

    def _bound(self) -> Model:
        def settled(site: Message) -> dict[str, Any]:
            is_flat = isinstance(unwrapped(site["fn"]), pyro.distributions.ImproperUniform)
            if is_flat and site["value"] is None:
                raise ModelError(
                    f"The prior of '{site['name']}' is improper, so it cannot be drawn from. Give "
                    "it a proper prior, or leave out the prior's draws."
                )
            return {"enumerate": None} if site["name"] in self.values else {}

        return poutine.infer_config(Bind(self.values, self.call, strict=False)(self.model), settled)

    def _trace(self, model: Model) -> Any:
        return poutine.trace(model).get_trace(*self.call.args, **self.call.kwargs)


class MappableEnumeration(TorchFunctionMode):
    """Lets Pyro's enumeration run under `vmap`, where no gradient is needed.

    Pyro reads `Tensor.data` to learn a shape, and takes a logarithm with a gradient of its own.
    `vmap` forbids both, and a loop over the draws is many times slower.
    """

    def __enter__(self) -> Any:
        self._safe_log, torch_log.safe_log = torch_log.safe_log, torch.log
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        torch_log.safe_log = self._safe_log
        super().__exit__(*details)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_data_read = getattr(func, "__self__", None) is Tensor.data
        return args[0].detach() if is_data_read else func(*args, **(kwargs or {}))


def source_of(samples: Values) -> DrawSource:
    return lambda rows: {name: values[rows] for name, values in samples.items()}


def replicate(site: Message) -> Tensor | None:
    """A new draw of an observed site; None if its distribution has only a density."""
    try:
        return pyro.sample(f"{site['name']} replicate", site["fn"].expand(scored_shape(site)))
    except NotImplementedError:
        return None


class SiteDraws:
    """The model's sites over all its data, whether in one call, a subsampled plate or a loader.

    Args:
        example: One draw of the latents. Those that it lacks are drawn from the prior.
        guide: Says how a network is to be run.

    Attributes:
        sites: Each site as it first appears, for its kind, plates and shape.
        unfitted: The latents that `example` lacks.
        shared: Those of them that several parts of the data share.
        first: The model at `example`, on the first part of the data.
    """

    def __init__(self, model: Model, arguments: Arguments, example: Values, guide: Any) -> None:
        self.model, self.example = served(model, guide), example
        self.sites = self._sites_of(arguments.first())
        self._calls, self._axes = all_rows(model, arguments, example)
        self._flattened: set[Key] = set()
        # A model with one site for each row has other sites in other parts of the data.
        for call in self._calls if len(self._calls) > 1 else ():
            for name, site in self._sites_of(call).items():
                if self.sites.setdefault(name, site) is site and site["is_observed"]:
                    self._axes = {**self._axes, name: None}
        for site in filter(is_data, self.sites.values()):
            check_not_broadcast(site)
        devices = (torch.as_tensor(site["value"]).device for site in self.sites.values())
        self.device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        latents = (name for name, site in self.sites.items() if not site["is_observed"])
        self.unfitted = [name for name in latents if name not in example]
        self.shared = [n for n in self.unfitted if len(self._calls) > 1 and n not in self._axes]
        self.first = ModelAtDraw(self.model, self._calls[0], example)

    def stream(
        self, read: Reader, latents: DrawSource, count: int
    ) -> Iterator[tuple[slice, dict[Key, Tensor]]]:
        """What `read` gives over all the rows, draws first, for a few draws at a time."""
        example, mappers = dict(self.example), []
        for call in self._calls:
            with kept_buffers():
                mappers.append(DrawMapper(partial(self._run, read, call), example))
            example |= _shared(mappers[-1].example)
        one_draw = [tensor for mapper in mappers for tensor in mapper.example.values()]
        size = sum(tensor.nbytes for tensor in (*one_draw, *example.values()))
        step = max(1, DRAW_BYTES // max(size, 1))
        for start in range(0, count, step):
            rows = slice(start, min(start + step, count))
            yield rows, self._collect(mappers, dict(latents(rows)), rows.stop - start)

    def fixed(self, read: Reader) -> dict[Key, Tensor]:
        """What `read` gives at `example`, without a dimension for draws."""
        one = {name: value[None] for name, value in self.example.items()}
        ((_, found),) = self.stream(read, lambda _: one, 1)
        return {key: tensor[0] for key, tensor in found.items()}

    def observations(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Each observed site's value, and which of its entries are not masked, on the CPU."""

        def read(run: ModelAtDraw) -> dict[Key, Tensor]:
            sites = [(name, site) for name, site in run.sites.items() if is_data(site)]
            values = {("value", name): s["value"].expand(full_shape(s)) for name, s in sites}
            return values | {("entries", name): counted_entries(site) for name, site in sites}

        found = {key: tensor.cpu() for key, tensor in self.fixed(read).items()}
        return {n: (found["value", n], found["entries", n]) for _, n in found}

    def plate_names(self, key: Key) -> dict[int, str]:
        """The plate along each axis that has one, in what was collected for this key."""
        plates = {} if key in self._flattened else plate_axes(self.sites[key[1]])
        return {axis: plate for plate, axis in plates.items()}

    def _sites_of(self, call: Call) -> dict[str, Message]:
        with torch.no_grad(), poutine.block(), kept_buffers():
            return ModelAtDraw(self.model, call, self.example).sites

    def _run(self, read: Reader, call: Call, values: Values) -> dict[Key, Tensor]:
        run = ModelAtDraw(self.model, call, values)
        # These are drawn from the prior in the first part that has them, and kept for the others.
        drawn = [name for name in self.shared if name in run.sites and name not in values]
        return read(run) | {(_SHARED, name): run.sites[name]["value"] for name in drawn}

    def _collect(self, mappers: list[DrawMapper], values: dict, count: int) -> dict[Key, Tensor]:
        pieces: dict[Key, list[Tensor]] = defaultdict(list)
        for call, mapper in zip(self._calls, mappers, strict=True):
            with kept_buffers():
                results = mapper(count, source_of(values))
            values |= _shared(results)
            for (label, name), tensor in results.items():
                if label != _SHARED:
                    pieces[label, name].append(self._without_padding(tensor, name, call))
        joined = {key: self._joined(key, parts) for key, parts in pieces.items()}
        return {key: whole for key, whole in joined.items() if whole is not None}

    def _without_padding(self, tensor: Tensor, name: str, call: Call) -> Tensor:
        axis = self._axes.get(name)
        for valid in call.masks.values() if axis is not None else ():
            tensor = tensor.narrow(1 + axis, 0, int(valid.sum()))  # type: ignore[operator]
        return tensor

    def _joined(self, key: Key, pieces: list[Tensor]) -> Tensor | None:
        first, name = pieces[0], key[1]
        if len(pieces) == 1:
            return first
        if name not in self._axes:
            is_shared = key[0] == "log_likelihood" or is_data(self.sites[name])
            # A value that changes with the batch, but has no rows, belongs to no whole.
            return first if is_shared or all(is_same(p, first) for p in pieces[1:]) else None
        axis, rank = self._axes[name], min(len(full_shape(self.sites[name])), first.dim() - 1)
        if axis is not None and axis < rank:
            others = {(piece.shape[: 1 + axis], piece.shape[2 + axis :]) for piece in pieces}
            if len(others) == 1:
                return torch.cat(pieces, 1 + axis)
        # The batches are ragged, or each has one log probability, or their rows have no axis.
        self._flattened.add(key)
        return torch.cat([piece.unsqueeze(1).flatten(1, 1 + rank) for piece in pieces], 1)


def _shared(results: Mapping[Key, Tensor]) -> dict[str, Tensor]:
    return {name: value for (label, name), value in results.items() if label == _SHARED}
