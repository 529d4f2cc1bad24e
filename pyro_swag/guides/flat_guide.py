"""A Pyro guide around any distribution over the flat unconstrained latents."""

import copy
import pickle
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Self

import pyro
import torch
from pyro import distributions as dist
from pyro import poutine
from pyro.infer.autoguide import AutoContinuous
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor

from ..core.errors import SWAGError, check_count
from ..core.gaussian import Colouring, LowRankGaussian
from ..core.mixture import Mixture
from ..core.private import tree_leaves
from ..core.threads import one_at_a_time
from ..models.calls import Arguments
from ..models.contexts import forked_rng
from ..models.initialization import init_near_prior
from ..models.modules import kept_buffers
from ..models.params import FittedParams, live_params
from ..models.sites import Latents, Model, find_latents, init_to_known, trace_model, unblocked
from .model_check import check_same, check_shapes
from .points import KeepJacobians
from .quantiles import repeatable_draws, site_quantiles
from .summary import summarise

if TYPE_CHECKING:
    from pandas import DataFrame


class FlatGuide(AutoContinuous):
    """Base class. Subclasses give `get_posterior`.

    The sites are kept as plain data, not as a trace of the model, so a guide can be copied,
    saved and loaded whole.

    Attributes:
        latents: The model's latents, once it has been run.
        fitted_params: The values that fitting gave to the model's own `pyro.param` sites.
    """

    def __init__(self, model: Model, init_loc_fn: Callable = init_near_prior) -> None:
        if not callable(model):
            raise SWAGError(f"The model must be callable, not a {type(model).__name__}.")
        super().__init__(model, init_loc_fn=init_loc_fn)
        # In a tuple, a model that is a module does not become a submodule of the guide.
        self._source: tuple[Any, Callable] = (model, init_loc_fn)
        self.latents: Latents | None = None
        self.fitted_params = FittedParams()
        self.plates: dict[str, Any] = {}
        self._is_unchecked = False
        self._checked_arguments: list | None = None

    @one_at_a_time()
    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        # `Predictive` masks the guide. Others, such as a forecaster, may mean a plate to grow.
        if poutine.get_mask() is False:
            self.prepare(*args, **kwargs)
        else:
            self._meet(args, kwargs)
        self._check_params()
        with KeepJacobians() if am_i_wrapped() else nullcontext():
            return super().forward(*args, **kwargs)

    def prepare(self, *args: Any, **kwargs: Any) -> Latents:
        """The model's latents, after checking that these arguments leave their shapes unchanged."""
        is_new, (model, init) = self.latents is None, self._source
        latents = self._meet(args, kwargs)
        key = [(id(leaf), getattr(leaf, "shape", None)) for leaf in tree_leaves((args, kwargs))]
        if not is_new and model is not None and key != self._checked_arguments:
            with self.fitted_params.applied(), forked_rng(latents.initial().device), kept_buffers():
                check_shapes(model, init, latents, Arguments(model, args, kwargs).first())
        self._checked_arguments = key
        return latents

    @torch.no_grad()
    def sample(self, num_samples: int = 1000) -> dict[str, Tensor]:
        """Draws of each latent site, in its own support, with the draws as the first dimension."""
        latents = self._known_latents((), {})
        count = check_count("num_samples", num_samples)
        return latents.constrain(self.get_posterior().sample((count,)))

    @torch.no_grad()
    def summary(self, sites: str | Sequence[str] | None = None) -> "DataFrame":
        """ArviZ's table of each latent's mean, sd and interval.

        Its column ``suspect`` marks the sites whose error bars failed the fit's check.

        Args:
            sites: The names of the sites to show. By default, all.
        """
        report = getattr(self, "report", None)
        names = [sites] if isinstance(sites, str) else sites
        suspects = getattr(report, "suspect_sites", ())
        return summarise(self.get_posterior(), self._known_latents((), {}), names, suspects)

    @torch.no_grad()
    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Each site's value at the median of the unconstrained latents."""
        latents = self._known_latents(args, kwargs)
        posterior = self.get_posterior()
        is_mixture = isinstance(posterior, Mixture)
        centre = repeatable_draws(posterior).median(0).values if is_mixture else posterior.mean
        return latents.constrain(centre.clone())

    @torch.no_grad()
    def quantiles(self, quantiles: Any, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Marginal quantiles of each site, with the quantiles as the first dimension."""
        latents = self._known_latents(args, kwargs)
        return site_quantiles(self.get_posterior(), latents, quantiles)

    @torch.no_grad()
    def initial_params(self, num_chains: int = 1) -> dict[str, Tensor]:
        """Unconstrained draws, as ``MCMC(kernel, initial_params=...)`` takes them."""
        shape = () if check_count("num_chains", num_chains) == 1 else (num_chains,)
        draws = self.get_posterior().sample(shape)
        return {
            name: t.clone()
            for name, t in self._known_latents((), {}).layout.unflatten(draws).items()
        }

    def get_base_dist(self) -> dist.Distribution:
        with torch.no_grad():
            zeros = torch.zeros_like(self.get_posterior().mean)
        return dist.Normal(zeros, 1.0).to_event(1)

    @torch.no_grad()
    def get_transform(self, *args: Any, **kwargs: Any) -> Colouring:
        posterior = self.get_posterior()
        if not isinstance(posterior, LowRankGaussian):
            raise SWAGError("Only a Gaussian guide has a transform. For a mixture, use a member's.")
        return Colouring(posterior)

    def _loc_scale(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        posterior = self.get_posterior()
        return posterior.mean, posterior.stddev

    def _check_params(self) -> None:
        self.fitted_params.check()

    def _meet(self, args: tuple, kwargs: dict[str, Any]) -> Latents:
        """Run the model, if that has not happened yet, and return its latents."""
        if self.latents is None:
            self._setup_prototype(*args, **kwargs)
        elif self._is_unchecked:
            self._check_loaded(args, kwargs)
        assert self.latents is not None
        return self.latents

    def _known_latents(self, args: tuple, kwargs: dict[str, Any]) -> Latents:
        if args or kwargs:
            return self._meet(args, kwargs)
        if self.latents is None:
            try:
                return self.prepare()
            except TypeError as error:
                raise SWAGError(
                    "The guide has not seen its model yet. Call fit() with the model's arguments."
                ) from error
        return self.latents

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        model, init = self._source
        call = Arguments(model, args, kwargs).first()
        with kept_buffers():
            self._adopt(find_latents(model, init, call.args, call.kwargs))

    def _adopt(self, latents: Latents) -> None:
        """Fill in the attributes that `AutoContinuous` reads."""
        self.latents, self.latent_dim = latents, latents.layout.size
        self._unconstrained_shapes = {n: s.unconstrained_shape for n, s in latents.sites.items()}
        self._cond_indep_stacks = {name: site.frames for name, site in latents.sites.items()}
        self._prototype_frames = {f.name: f for s in latents.sites.values() for f in s.frames}
        self._checked_arguments = None
        with poutine.block():  # NeuTra reads the plates, perhaps before the guide is first called.
            self.plates = {
                name: pyro.plate(name, frame.size, dim=frame.dim)
                for name, frame in self._prototype_frames.items()
            }
        self.prototype_trace = poutine.Trace()
        for name, site in latents.sites.items():
            split = site.value.dim() - site.event_dim
            shape = dist.ImproperUniform(
                site.support, site.value.shape[:split], site.value.shape[split:]
            )
            self.prototype_trace.add_node(
                name,
                name=name,
                type="sample",
                fn=shape,
                value=site.value,
                is_observed=False,
                infer={},
                cond_indep_stack=site.frames,
            )

    def _load_latents(self, state: dict[str, Any], device: torch.device) -> Callable[[], None]:
        """The part of `Persistent._prepare_load` that all guides share."""
        latents = Latents.from_state(state["latents"], device)
        params = FittedParams.from_state(state["params"], device)
        if self.latents is not None:
            ours = [site for name, site in self.latents.sites.items() if name not in latents.others]
            check_same(Latents(ours), latents)

        def commit() -> None:
            self._adopt(latents)
            self.fitted_params, self._is_unchecked = params, True

        return commit

    def _check_loaded(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """A model needs its arguments to run, so a loaded guide checks it at the first call."""
        assert self.latents is not None
        model, init = self._source
        call = Arguments(model, args, kwargs).first()
        saved = self.latents
        with torch.random.fork_rng(devices=[]), kept_buffers():
            # As in any prediction, sites that the guide does not know are left to their prior.
            found = find_latents(model, init, call.args, call.kwargs, only=saved.sites)
            check_same(found, saved)
            if self.fitted_params.values:
                init = init_to_known({name: site.value for name, site in found.sites.items()}, init)
                trace = trace_model(unblocked(model), init, call.args, call.kwargs)
                self.fitted_params.adopt(live_params(trace))
        self._adopt(found)
        self._follow(found.initial())
        self._is_unchecked = False

    def _follow(self, like: Tensor) -> None:
        """Move the posterior to the device and dtype that the model works in."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `cpu` and `double`. The model is the user's to move."""
        if self.latents is not None:
            before, moved = self.latents, self.latents.converted(fn)
            if any(moved.sites[n].value is not site.value for n, site in before.sites.items()):
                self._follow(moved.initial())
                self._adopt(moved)
        return self

    def __getstate__(self) -> dict[str, Any]:
        # Pyro's own version strips the model from the original, not from the copy.
        state: dict[str, Any] = {**vars(self), "master": None, "_model": None, "plates": {}}
        state["_source"] = tuple(picklable_or_none(part) for part in self._source)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        model, init = state["_source"]
        self._source, self._model = (model, init or init_near_prior), (model,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy with its own state and the same model."""
        state: dict[str, Any] = {**vars(self), "master": None, "plates": {}}
        shared = {name: state.pop(name) for name in self._shared_by_copies}
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__({**copy.deepcopy(state, memo), **shared})
        twin._model = self._model
        return twin

    _shared_by_copies: tuple[str, ...] = ("_source", "_model")


class FixedGuide(FlatGuide):
    """A guide whose distribution is given, for latents that are known."""

    def __init__(self, model: Model, latents: Latents, posterior: dist.Distribution) -> None:
        super().__init__(model)
        self._adopt(latents)
        self._posterior = posterior

    def get_posterior(self, *args: Any, **kwargs: Any) -> dist.Distribution:
        return self._posterior

    def _follow(self, like: Tensor) -> None:
        self._posterior = _moved(self._posterior, like)


def _moved(posterior: Any, like: Tensor) -> Any:
    if isinstance(posterior, Mixture):
        return Mixture([_moved(part, like) for part in posterior.components])
    if isinstance(posterior, dist.Delta):
        return dist.Delta(posterior.v.to(like), event_dim=1)
    return posterior.to(like)


def picklable_or_none(value: Any) -> Any:
    """Local functions and lambdas cannot be pickled, and a fitted guide draws without them."""
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    return value
