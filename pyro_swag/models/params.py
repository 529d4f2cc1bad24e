"""A model's own parameters: finding them, trying other values, and keeping fitted ones."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from torch import Tensor

from ..core.errors import SWAGError
from ..core.layout import FlatLayout
from ..core.threads import one_at_a_time
from .sites import decode_support, encode_support


def live_params(trace: Any) -> dict[str, Tensor]:
    """The unconstrained tensors, by name, that an optimiser would update."""
    stored = {} if _are_local() else dict(pyro.get_param_store().named_parameters())
    sites = (site for site in trace.nodes.values() if site["type"] == "param")
    found = {s["name"]: stored.get(s["name"], _unconstrained(s["value"])) for s in sites}
    unique = {id(t): (name, t) for name, t in found.items() if t.is_leaf and t.requires_grad}
    return dict(unique.values())


def _are_local() -> bool:
    return pyro.settings.get("module_local_params")


def _unconstrained(value: Any) -> Tensor:
    source = value.unconstrained() if hasattr(value, "unconstrained") else None
    return value if source is None else source


class Params:
    """The map between a model's own tensors and one flat vector."""

    def __init__(self, live: dict[str, Tensor]) -> None:
        self.live = live
        self.layout = FlatLayout({name: tensor.shape for name, tensor in live.items()})

    def flatten(self, like: Tensor) -> Tensor:
        """A copy of their present values."""
        parts = [tensor.detach().reshape(-1).to(like) for tensor in self.live.values()]
        return torch.cat([like[:0], *parts])

    def split(self, flat: Tensor) -> list[Tensor]:
        """A value for each tensor, in its dtype and on its device. Leading dimensions are kept."""
        if not self.live:
            return []
        parts = self.layout.unflatten(flat).values()
        return [part.to(tensor) for part, tensor in zip(parts, self.live.values(), strict=True)]


@contextmanager
def lent(tensors: Iterable[Tensor], values: Iterable[Tensor]) -> Iterator[None]:
    """Point `tensors` at other memory for the length of the block. Their own is not written to.

    This reaches a parameter however the model holds it, also in TorchScript and custom functions.
    """
    own = [(tensor, tensor.data) for tensor in tensors]
    try:
        for (tensor, _), value in zip(own, values, strict=True):
            tensor.data = value
        yield
    finally:
        for tensor, data in own:
            tensor.data = data


class FittedParams:
    """Copies of the model's parameters, as they were when a guide was fitted.

    They live in Pyro's global store, where clearing it or a second fit would silently pair this
    guide's latents with other values. Under ``module_local_params=True`` they live in the model
    alone, and the store is never touched.

    Args:
        live: The model's own tensors, by name.
        values: What to remember, if not their present values. `restore` writes them to the model.
    """

    def __init__(
        self, live: dict[str, Tensor] | None = None, values: Mapping[str, Tensor] | None = None
    ) -> None:
        self.live = dict(live or {})
        self.is_local = bool(self.live) and _are_local()
        known = pyro.get_param_store().get_state()["constraints"] if live else {}
        real = torch.distributions.constraints.real
        self.constraints = {name: known.get(name, real) for name in self.live}
        self.values: dict[str, Tensor] = {}
        self.values.update({name: tensor.detach().clone() for name, tensor in self.live.items()})
        for name, value in (values or {}).items():
            self.values[name].copy_(value.detach())

    def remember(self) -> None:
        """Accept the values that the model holds now."""
        self.values.update({name: t.detach().clone() for name, t in self._current().items()})

    def restore(self) -> None:
        """Put the remembered values back in the model."""
        for name, tensor in self._current().items():
            tensor.data.copy_(self.values[name])

    def check(self) -> None:
        """Refill a cleared store, and refuse to go on if the model now holds other values."""
        for name, tensor in self._current().items():
            if not torch.equal(tensor.detach(), self.values[name].to(tensor)):
                raise SWAGError(
                    f"The model's parameter '{name}' has changed since this guide was fitted, "
                    "probably by another fit. Call guide.fitted_params.restore() to put the fitted "
                    "values back, or guide.fitted_params.remember() to accept the present ones."
                )

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The remembered values, for the length of the block only."""
        current = self._current()
        values = [self.values[name].to(tensor, copy=True) for name, tensor in current.items()]
        with one_at_a_time(), lent(current.values(), values):
            yield

    def adopt(self, live: dict[str, Tensor]) -> None:
        """Hand loaded values to the tensors of a model that has just been run."""
        self.live = {name: tensor for name, tensor in live.items() if name in self.values}
        self.is_local = _are_local()
        self.restore()

    def state(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "value": value, "constraint": encode_support(self.constraints[name])}
            for name, value in self.values.items()
        ]

    @classmethod
    def from_state(cls, state: list[dict[str, Any]], device: torch.device) -> "FittedParams":
        params = cls()
        for entry in state:
            params.values[entry["name"]] = entry["value"].to(device, copy=True)
            params.constraints[entry["name"]] = decode_support(entry["constraint"], device)
        return params

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "live": {}}

    def _current(self) -> dict[str, Tensor]:
        if not self.values or self.is_local or _are_local():
            return self.live
        store = pyro.get_param_store()
        for name, value in self.values.items():
            if name not in store:
                tensor = self.live.get(name, value.clone().requires_grad_())
                tensor.data.copy_(value)
                constraint = self.constraints[name]
                store.set_state({"params": {name: tensor}, "constraints": {name: constraint}})
        stored = dict(store.named_parameters())
        return {name: stored[name] for name in self.values}
