"""A Gaussian guide that stock SVI can train, without sharing state with any other."""

import itertools
from typing import Any

import pyro
import torch
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor

from ..core.gaussian import LowRankGaussian
from .flat_guide import FlatGuide
from .refinement import refined, refinement_parameters

_NAMES = itertools.count(1)


def unique_name(stem: str) -> str:
    """Pyro's store is global, and guides with one name would share their parameters in it."""
    return f"{stem}_{next(_NAMES)}"


class RefinableGuide(FlatGuide):
    """Subclasses give `_base_posterior`. Its parameters appear when SVI first asks for them."""

    _store_name = ""
    _refined: tuple[Tensor, LowRankGaussian] | None = None

    def _base_posterior(self) -> Any:
        raise NotImplementedError

    def get_posterior(self, *args: Any, **kwargs: Any) -> Any:
        """The distribution of the flat unconstrained latents."""
        self._known_latents(args, kwargs)
        base = self._base_posterior()
        if not self._parameters:
            return base
        # Optimisers write through `.data`, so only the values tell whether they have stepped.
        key = torch.cat([self._parameters[name].detach() for name in ("shift", "log_scale")])
        if self._refined is None or not torch.equal(key, self._refined[0]):
            if key.any():
                self.fitted_params.remember()
            with torch.no_grad():
                self._refined = key, refined(base, self._parameters) if key.any() else base
        return self._refined[1]

    @property
    def loc(self) -> Tensor:
        """A copy of the posterior mean of the flat unconstrained latents."""
        return self.get_posterior().mean.clone()

    def sample_latent(self, *args: Any, **kwargs: Any) -> Tensor:
        posterior = self._base_posterior()
        if torch.is_grad_enabled() and isinstance(posterior, LowRankGaussian):
            if not self._parameters:
                self._parameters.update(refinement_parameters(posterior))
            for name, parameter in self._parameters.items():
                self._declare(name, parameter)
            posterior = refined(posterior, self._parameters)
        elif self._parameters:
            posterior = self.get_posterior()
        return pyro.sample(f"_{self._pyro_name}_latent", posterior, infer={"is_auxiliary": True})

    def _declare(self, name: str, tensor: Tensor) -> None:
        """Show a parameter to whatever inference algorithm is listening."""
        if am_i_wrapped():
            self._store_name = self._store_name or unique_name(type(self).__name__)
            pyro.param(f"{self._store_name}.{name}", tensor)

    def _check_params(self) -> None:
        if self._parameters and self.fitted_params.values:
            self.get_posterior()  # SVI moves the model's parameters along with the guide's.
        super()._check_params()

    def _forget_refinement(self) -> None:
        store = pyro.get_param_store()
        for name in [key for key in store.keys() if key.startswith(f"{self._store_name}.")]:  # noqa: SIM118
            del store[name]
        self._parameters.clear()
        self._store_name, self._refined = "", None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_store_name": ""})
