"""The values that a fit gave to the model's own `pyro.param` sites."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from torch import Tensor

from ..core.errors import warn
from . import supports


def live_params(trace: Any) -> dict[str, Tensor]:
    """The unconstrained tensors, by name, that an optimiser would update."""
    stored = dict(pyro.get_param_store().named_parameters())
    sites = (site for site in trace.nodes.values() if site["type"] == "param")
    found = {site["name"]: stored.get(site["name"], site["value"]) for site in sites}
    unique = {id(t): (name, t) for name, t in found.items() if t.is_leaf and t.requires_grad}
    return dict(unique.values())


class FittedParams:
    """Copies of the model's parameters, as they were when a guide was fitted.

    They live in Pyro's global store, where clearing it or a second fit would silently pair this
    guide's latents with other values.
    """

    def __init__(self, live: dict[str, Tensor] | None = None) -> None:
        self.live = dict(live or {})
        known = pyro.get_param_store().get_state()["constraints"] if live else {}
        real = torch.distributions.constraints.real
        self.constraints = {name: known.get(name, real) for name in self.live}
        self.values: dict[str, Tensor] = {}
        self.remember()

    def remember(self) -> None:
        self.values.update({name: tensor.detach().clone() for name, tensor in self.live.items()})

    def restore(self) -> None:
        """Put the remembered values back in the model."""
        for name, tensor in self._current().items():
            tensor.data.copy_(self.values[name])

    def check(self) -> None:
        """Refill a cleared store, and warn if the model now holds other values."""
        for name, tensor in self._current().items():
            if not torch.equal(tensor.detach(), self.values[name].to(tensor)):
                warn(
                    f"The model's parameter '{name}' has changed since this guide was fitted, "
                    "probably by another fit. Call guide.fitted_params.restore() before "
                    "predicting with this guide."
                )
                return

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The remembered values, for the length of the block only."""
        before = [(tensor, tensor.detach().clone()) for tensor in self._current().values()]
        try:
            self.restore()
            yield
        finally:
            for tensor, value in before:
                tensor.data.copy_(value)

    def adopt(self, live: dict[str, Tensor]) -> None:
        """Hand loaded values to the tensors of a model that has just been run."""
        self.live = {name: tensor for name, tensor in live.items() if name in self.values}
        self.restore()

    def state(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "value": value, "constraint": supports.encode(self.constraints[name])}
            for name, value in self.values.items()
        ]

    @classmethod
    def from_state(cls, state: list[dict[str, Any]], device: torch.device) -> "FittedParams":
        params = cls()
        for entry in state:
            params.values[entry["name"]] = entry["value"].to(device, copy=True)
            params.constraints[entry["name"]] = supports.decode(entry["constraint"], device)
        return params

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "live": {}}

    def _current(self) -> dict[str, Tensor]:
        if not self.values:
            return {}
        store = pyro.get_param_store()
        for name, value in self.values.items():
            if name not in store:
                tensor = self.live.get(name, value.clone().requires_grad_())
                tensor.data.copy_(value)
                constraint = self.constraints[name]
                store.set_state({"params": {name: tensor}, "constraints": {name: constraint}})
        stored = dict(store.named_parameters())
        return {name: stored[name] for name in self.values}
