"""A Pyro guide around one `Result`: a Gaussian, a mixture or draws of the flat latents."""

import copy
import inspect
import io
import pickle
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

import pyro
import torch
from pyro import distributions as dist
from pyro import poutine
from pyro.distributions.util import sum_rightmost
from pyro.infer.autoguide import AutoContinuous
from torch import Tensor, nn
from torch.distributions import biject_to, register_kl
from torch.distributions.transforms import identity_transform

from ..core import errors
from ..core.errors import ModelError, NotFittedError, StateError, SWAGError
from ..core.gaussian import Colouring, LowRankGaussian
from ..core.mixture import Mixture
from ..core.private import tree_leaves
from ..core.randomness import forked_rng
from ..core.threads import one_at_a_time
from ..fitting.result import Result
from ..models.calls import Arguments, Call, OneCall, check_names
from ..models.contexts import kept_buffers
from ..models.params import FittedParams, live_params
from ..models.sites import (
    Latents,
    Model,
    find_latents,
    init_near_prior,
    init_to_known,
    sample_sites,
    trace_model,
    unblocked,
)
from .summary import Sites, repeatable_draws, site_quantiles, summarise

if TYPE_CHECKING:
    from pandas import DataFrame

NOT_FITTED = (
    "This guide is not fitted. Call guide.fit(*args), or train it with SVI, or with SWAGInference "
    "past its start step."
)


class FlatGuide(AutoContinuous):
    """The base of all our guides, which serves whatever its `result` holds.

    The sites are kept as plain data, not as a trace of the model, so a guide can be copied,
    saved and loaded whole.

    Attributes:
        latents: The model's latents, once it has been run.
        fitted_params: The values that fitting gave to the model's own `pyro.param` sites.
    """

    _shared_by_copies: tuple[str, ...] = ("_source", "_model", "_arguments")

    def __init__(self, model: Model, init_loc_fn: Callable = init_near_prior) -> None:
        if not callable(model):
            raise SWAGError(f"The model must be callable, not a {type(model).__name__}.")
        super().__init__(model, init_loc_fn=init_loc_fn)
        # In a tuple, a model that is a module does not become a submodule of the guide.
        self._source: tuple[Any, Callable] = (model, init_loc_fn)
        self.latents: Latents | None = None
        self.fitted_params = FittedParams()
        self.plates: dict[str, Any] = {}
        self._result = Result()
        self._is_unchecked = False
        self._checked_arguments: list | None = None
        self._arguments: tuple[tuple, dict[str, Any], bool] | None = None

    @property
    def result(self) -> Result:
        """Everything that the guide has learnt."""
        return self._result

    @property
    def report(self) -> Any:
        """What the last fit or loop did, and how far to trust it; None before any."""
        return self.result.report

    @property
    def is_fitted(self) -> bool:
        """Whether the guide has learnt anything of the posterior."""
        return not self.result.is_empty

    def distribution(self) -> Any:
        """What the flat unconstrained latents are drawn from: a Gaussian, a mixture or draws."""
        if (result := self.result).unfinished is not None:
            raise NotFittedError(
                "The fit was interrupted, so the guide has no posterior yet. Call fit() again on "
                "the same data to finish it, or read its snapshots with guide.variant('swag')."
            )
        if result.is_empty:
            raise NotFittedError(NOT_FITTED)
        return self.get_posterior() if result.source == "gaussian" else result.distribution

    def get_posterior(self, *args: Any, **kwargs: Any) -> Any:
        """The main Gaussian, or `distribution` for a guide that has none."""
        if (posterior := self.result.gaussian or self.result.distribution) is None:
            raise NotFittedError(NOT_FITTED)
        return posterior

    @one_at_a_time()
    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        latents = self._meet(OneCall(args), kwargs)
        # `Predictive` masks the guide. Others, such as a forecaster, may mean a plate to grow.
        if is_masked := poutine.get_mask() is False:
            self.prepare(*args, **kwargs)
        if latents.schema and self._source[0] is not None:  # Pyro passes tables as they are.
            check_names(self._source[0], latents.schema, args, kwargs)
        plates, values = self._create_plates(*args, **kwargs), {}
        outer, shapes = (flat := self._draw_latent(plates)).shape[:-1], latents.layout.shapes
        parts = flat.split(latents.layout.sizes, -1)
        for site, part in zip(latents.sites.values(), parts, strict=True):
            # The site's own plates take the place of the last dimensions of size one.
            kept = max(0, len(outer) - site.value.dim() + site.event_dim)
            unconstrained = part.reshape(outer[:kept] + shapes[site.name])
            transform, jacobian = biject_to(site.support), 0.0
            value = transform(unconstrained)
            is_real = getattr(transform, "base_transform", transform) == identity_transform
            if not (is_masked or is_real):
                terms = transform.inv.log_abs_det_jacobian(value, unconstrained)
                jacobian = sum_rightmost(terms, terms.dim() - value.dim() + site.event_dim)
            with ExitStack() as stack:
                for frame in site.frames:
                    stack.enter_context(plates[frame.name])
                point = _Point(value, jacobian, site.event_dim, validate_args=False)
                values[site.name] = pyro.sample(site.name, point)
        return values

    def prepare(self, *args: Any, **kwargs: Any) -> Latents:
        """The model's latents, after checking that these arguments leave their shapes unchanged."""
        is_new, (model, init) = self.latents is None, self._source
        latents = self._meet(args, kwargs)
        key = [(id(leaf), getattr(leaf, "shape", None)) for leaf in tree_leaves((args, kwargs))]
        if not is_new and model is not None and key != self._checked_arguments:
            with self.fitted_params.applied(), forked_rng(latents.initial().device), kept_buffers():
                _check_shapes(model, init, latents, self._call(args, kwargs))
        self._checked_arguments = key
        return latents

    @one_at_a_time()
    @torch.no_grad()
    def sample(
        self,
        num_samples: int = 1000,
        *args: Any,
        sites: str | Sequence[str] | None = None,
        **kwargs: Any,
    ) -> dict[str, Tensor]:
        """Draws of each site, in its own support, with the draws as the first dimension.

        Args:
            args: The model's arguments, for deterministic sites. By default those of the fit,
                which a guide forgets when it is saved.
            sites: The latent and deterministic sites to draw. By default, the latents and the
                deterministic sites that depend on nothing else.
        """
        count, posterior = errors.check_count("num_samples", num_samples), self.distribution()
        with self.fitted_params.applied(), kept_buffers():
            return self._sites(sites, args, kwargs).drawn(posterior, count)

    @one_at_a_time()
    @torch.no_grad()
    def summary(
        self,
        sites: str | Sequence[str] | None = None,
        *args: Any,
        prob: float | None = None,
        **kwargs: Any,
    ) -> "DataFrame":
        """ArviZ's table of each site's mean, sd and interval, with the ESS and R-hat of chains.

        Its column ``suspect`` is False only where a check or converged chains vouch for the error
        bars. Otherwise it is True, ``"not converged"`` or ``"unchecked"``.

        Args:
            sites: As for `sample`, and so are `args`.
            prob: The probability inside the interval. By default, ArviZ's.
        """
        prob = None if prob is None else errors.check_probability("prob", prob)
        posterior = self.distribution()
        with self.fitted_params.applied(), kept_buffers():
            found = self._sites(sites, args, kwargs)
            return summarise(found, posterior, self.result.chains, self.report, prob)

    @torch.no_grad()
    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Each site's value at the median of the unconstrained latents."""
        latents, posterior = self._known_latents(args, kwargs), self.distribution()
        if isinstance(posterior, LowRankGaussian):
            return latents.constrain(posterior.mean.clone())
        return latents.constrain(repeatable_draws(posterior).median(0).values)

    @torch.no_grad()
    def quantiles(self, quantiles: Any, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Marginal quantiles of each site, with the quantiles as the first dimension."""
        latents = self._known_latents(args, kwargs)
        return site_quantiles(self.distribution(), latents, quantiles)

    @torch.no_grad()
    def initial_params(self, num_chains: int = 1) -> dict[str, Tensor]:
        """Unconstrained draws, as ``MCMC(kernel, initial_params=...)`` takes them."""
        shape = () if errors.check_count("num_chains", num_chains) == 1 else (num_chains,)
        draws = self.distribution().sample(shape)
        parts = self._known_latents((), {}).layout.unflatten(draws)
        return {name: part.clone() for name, part in parts.items()}

    def get_base_dist(self) -> dist.Distribution:
        return dist.Normal(torch.zeros_like(self.get_posterior().mean), 1.0).to_event(1)

    def get_transform(self, *args: Any, **kwargs: Any) -> Colouring:
        posterior = self.get_posterior()
        if not isinstance(posterior, LowRankGaussian):
            raise SWAGError("Only a Gaussian guide has a transform. Use a member's, or the fit's.")
        return Colouring(posterior)

    def sample_latent(self, *args: Any, **kwargs: Any) -> Tensor:
        self._known_latents(args, kwargs)
        return self._draw_latent(self.plates)

    @property
    def _name(self) -> str:
        """The same in every process, and different for the guides of one model's parts."""
        assert self.latents is not None
        return f"{self._pyro_name}.{next(iter(self.latents.sites))}"

    def _draw_latent(self, plates: dict[str, Any]) -> Tensor:
        posterior = self.distribution()
        self.fitted_params.check()
        return self._sample(posterior)

    def _sample(self, distribution: Any, plates: Sequence[Any] = ()) -> Tensor:
        with ExitStack() as stack:
            for plate in plates:
                stack.enter_context(plate)
            return pyro.sample(f"_{self._name}_latent", distribution, infer={"is_auxiliary": True})

    def _hold(self, result: Result) -> None:
        self._result = result

    def _remember(self, args: tuple, kwargs: dict[str, Any], is_whole: bool = True) -> None:
        """Keep the model's arguments, in memory only, so that deterministic sites can be read."""
        self._arguments = args, kwargs, is_whole

    def _sites(self, names: Any, args: tuple, kwargs: dict[str, Any]) -> Sites:
        latents = self.prepare(*args, **kwargs) if args or kwargs else self._known_latents((), {})
        model = self._source[0]
        is_given = args or kwargs or (model is not None and _takes_nothing(model))
        if model is None or not (given := (args, kwargs, True) if is_given else self._arguments):
            return Sites(latents, None, None, False, names)
        arguments = Arguments(model, *given[:2], latents.schema)
        is_whole = given[2] and not arguments.is_loader
        return Sites(latents, unblocked(self.model), arguments.first(), is_whole, names)

    def _meet(self, args: tuple, kwargs: dict[str, Any]) -> Latents:
        """Run the model, if that has not happened yet, and return its latents."""
        if self.latents is None:
            self._find_latents(self._source[1], args, kwargs)
        elif self._is_unchecked and self._source[0] is not None:
            self._check_loaded(args, kwargs)
        if self._arguments is None:
            self._remember(args, kwargs, is_whole=False)
        assert self.latents is not None
        return self.latents

    def _known_latents(self, args: tuple, kwargs: dict[str, Any]) -> Latents:
        if args or kwargs:
            return self._meet(args, kwargs)
        if self.latents is None:
            try:
                return self.prepare()
            except TypeError as error:
                raise NotFittedError(
                    "The guide has not seen its model yet. Call fit() with the model's arguments."
                ) from error
        return self.latents

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        self._find_latents(self._source[1], OneCall(args), kwargs)

    def _find_latents(self, init: Callable, args: tuple, kwargs: dict[str, Any]) -> Call:
        """Adopt the latents that these arguments give. Returns their first call."""
        with kept_buffers():
            call = (arguments := Arguments(self._source[0], args, kwargs)).first()
            latents = find_latents(self._source[0], init, call.args, call.kwargs)
        self._adopt(latents.with_schema(arguments.schema))
        self._remember(args, kwargs, is_whole=False)
        return call

    def _call(self, args: tuple, kwargs: dict[str, Any]) -> Call:
        """The first call that these arguments stand for, with tables matched to the fit's."""
        assert self.latents is not None
        return Arguments(self._source[0], args, kwargs, self.latents.schema).first()

    def _adopt(self, latents: Latents) -> None:
        """Fill in the attributes that `AutoContinuous` reads."""
        self.latents, self.latent_dim = latents, latents.layout.size
        self._unconstrained_shapes = {n: s.unconstrained_shape for n, s in latents.sites.items()}
        self._prototype_frames = {f.name: f for s in latents.sites.values() for f in s.frames}
        self._checked_arguments = None
        frames = self._prototype_frames.values()
        with poutine.block():  # NeuTra reads the plates, perhaps before the guide is first called.
            self.plates = {f.name: pyro.plate(f.name, f.size, dim=f.dim) for f in frames}
        self.prototype_trace = poutine.Trace()
        for name, site in latents.sites.items():
            shape, split = site.value.shape, site.value.dim() - site.event_dim
            prior = dist.ImproperUniform(site.support, shape[:split], shape[split:])
            node = {"name": name, "type": "sample", "fn": prior, "value": site.value, "infer": {}}
            node.update(is_observed=False, cond_indep_stack=site.frames)
            self.prototype_trace.add_node(name, **node)

    def _load_latents(self, state: dict[str, Any], device: torch.device) -> Callable[[], None]:
        """The part of `Persistent._prepare_load` that all guides share."""
        latents = Latents.from_state(state["latents"], device)
        params = FittedParams.from_state(state["params"], device)
        if self.latents is not None:
            ours = [site for name, site in self.latents.sites.items() if name not in latents.others]
            _check_same(Latents(ours), latents)

        def commit() -> None:
            self._adopt(latents)
            self.fitted_params, self._is_unchecked = params, True

        return commit

    def _check_loaded(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """A model needs its arguments to run, so a loaded guide checks it at the first call."""
        assert self.latents is not None
        model, init = self._source
        call, saved = self._call(args, kwargs), self.latents
        with torch.random.fork_rng(devices=[]), kept_buffers():
            # As in any prediction, sites that the guide does not know are left to their prior.
            found = find_latents(model, init, call.args, call.kwargs, only=saved.sites)
            _check_same(found, saved)
            if self.fitted_params.values:
                init = init_to_known({name: site.value for name, site in found.sites.items()}, init)
                trace = trace_model(unblocked(model), init, call.args, call.kwargs)
                self.fitted_params.adopt(live_params(trace))
        self._adopt(found.with_schema(saved.schema))
        self._follow(found.initial())
        self._is_unchecked = False

    def _follow(self, like: Tensor) -> None:
        """Move the posterior to the device and dtype that the model works in."""
        self._hold(self.result.to(like))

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
        return {**state, "_source": tuple(map(free_of_data, self._source)), "_arguments": None}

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


class FixedGuide(FlatGuide):
    """A guide whose distribution is given, for latents that are known."""

    def __init__(self, model: Model, latents: Latents, posterior: Any) -> None:
        super().__init__(model)
        self._adopt(latents)
        if isinstance(posterior, LowRankGaussian):
            self._hold(Result(gaussian=posterior))
        else:
            mixture = posterior if isinstance(posterior, Mixture) else Mixture([posterior])
            self._hold(Result(mixture=mixture))


class _Point(dist.Delta):
    """A site's value, whose density is its transform's Jacobian.

    Pyro's KL divergence from a `Delta` leaves that density out, which would move the posterior
    under `TraceMeanField_ELBO`.
    """


@register_kl(_Point, dist.Distribution)
def _kl_from_point(point: _Point, prior: dist.Distribution) -> Tensor:
    return point.log_density - prior.log_prob(point.v)


def _takes_nothing(model: Model) -> bool:
    model = unblocked(model)
    return not inspect.signature(getattr(model, "forward", model)).parameters


def free_of_data(value: Any) -> Any:
    """`value` if it can be pickled and cannot hold training rows, and else None.

    A fitted guide draws without its model, as Pyro's own guides do once pickled.
    """
    try:
        _DataFinder(io.BytesIO()).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    return value


class _DataFinder(pickle.Pickler):
    """Refuses any array or table but weights, priors and running statistics."""

    def persistent_id(self, part: Any) -> Any:
        is_layer = isinstance(part, nn.Module) and hasattr(part, "running_mean")
        if is_layer or isinstance(part, nn.Parameter | torch.distributions.Distribution):
            return id(part)
        if hasattr(type(part), "__array__") and part.ndim:
            raise pickle.PicklingError
        return None


_NEW_GROUPS = (
    "To predict for new groups, keep the fitted site at its fitted size, sample the new groups in "
    "a second site from the same prior, and join the two with torch.cat. The guide leaves that "
    "second site to its prior, given the fitted hyperparameters."
)


@torch.no_grad()
def _check_shapes(model: Model, init: Callable, latents: Latents, call: Call) -> None:
    """Refuse arguments under which a fitted site has another shape, as when a plate has grown."""
    known = init_to_known({name: site.value for name, site in latents.sites.items()}, init)
    try:
        trace = trace_model(model, known, call.args, call.kwargs)
    except Exception:  # The arguments may be meant for another model that shares these latents.
        return
    for site in sample_sites(trace):
        fitted = latents.sites.get(site["name"])
        if fitted is None or site["is_observed"] or site["fn"].shape() == fitted.value.shape:
            continue
        sizes = {frame.name: frame.size for frame in fitted.frames}
        plates = [
            f" The plate '{frame.name}' has changed from {sizes[frame.name]} to {frame.size}."
            for frame in site["cond_indep_stack"]
            if sizes.get(frame.name, frame.size) != frame.size
        ]
        raise ModelError(
            f"The guide was fitted with '{site['name']}' of shape {tuple(fitted.value.shape)}, and "
            f"these arguments give it shape {tuple(site['fn'].shape())}.{''.join(plates)} "
            f"{_NEW_GROUPS}"
        )


def _check_same(found: Latents, saved: Latents) -> None:
    """Refuse a saved guide whose latents have other names, shapes or supports."""
    try:
        found.layout.check_same(saved.layout)
    except StateError as error:
        if found.sites.keys() != saved.sites.keys():
            raise
        raise StateError(f"{error} {_NEW_GROUPS}") from None
    probe = saved.initial() + 0.25
    ours, theirs = found.constrain(probe.to(found.initial())), saved.constrain(probe)
    for name, value in theirs.items():
        if not torch.allclose(ours[name].to(value), value, rtol=1e-4):
            raise StateError(
                f"The saved state is for a different model: '{name}' has support "
                f"{saved.sites[name].support} there and {found.sites[name].support} here."
            )
