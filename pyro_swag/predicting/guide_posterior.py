"""A fitted guide as a network's posterior: its latents are the weights, its model the network."""

import builtins
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from pyro import distributions as dist
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.distributions import Distribution

from ..core.errors import StateError, SWAGError
from ..core.mixture import Mixture
from ..core.validation import unvalidated
from ..guides.flat_guide import FlatGuide
from ..models.calls import Arguments, Call
from ..models.contexts import forked_rng
from ..models.log_joint import Bind, trace_at
from ..models.observations import counted, counted_entries
from ..models.params import FittedParams, live_params
from ..models.serving import Serving
from ..models.sites import Latents, Message, Model, is_derived, is_factor, unblocked
from ..networks.batches import TARGET_KEYS, Batch, BatchForms, BatchParser, Unpack, unpacked
from ..networks.draws import Draw, Tuning
from ..networks.likelihoods import Likelihood
from ..networks.posterior import NetworkPosterior
from ..networks.weights import NetworkWeights

#: Draws are made in groups of about this many bytes, each dealt evenly among the components.
GROUP_BYTES = 256 << 20

_USE_PREDICTIVE = "Use FastPredictive, compare or to_arviz, which serve any model."


class GuidePosterior(NetworkPosterior):
    """What `predict` and `Predictor` make of a guide."""

    def __init__(self, guide: FlatGuide) -> None:
        self._distribution = Mixture([guide.distribution()])
        assert guide.latents is not None
        if guide.model is None:
            raise SWAGError("The guide was pickled without its model. Use save() and load().")
        serving = getattr(guide, "serving", None)
        network = ModelNetwork(unblocked(guide.model), guide.latents, guide.fitted_params, serving)
        self.weights, self.tuning = ModelWeights(network), Tuning()

    def draws(
        self,
        num_samples: int,
        generator: torch.Generator | None = None,
        antithetic: bool = False,
        tuning: Tuning | None = None,
    ) -> Iterator[Draw]:
        if antithetic:
            raise SWAGError("A guide's draws cannot be mirrored. Leave out antithetic.")
        group = max(1, GROUP_BYTES // self.weights.reference().nbytes)
        for start in range(0, num_samples, group):
            for flat in self._distribution.draw(min(group, num_samples - start), generator):
                yield Draw(self.weights, flat, 1 / num_samples, self.tuning, needs_refresh=False)


class ModelNetwork(nn.Module):
    """A Pyro model as a module, from the model's arguments to its one observed site.

    Its only weight is the flat vector of unconstrained latents. Copies share the model.
    """

    def __init__(
        self, model: Model, latents: Latents, params: FittedParams, serving: Serving | None
    ) -> None:
        super().__init__()
        self.flat = nn.Parameter(latents.initial().to(_device_of(model)))
        self.fit = _Fit(model if serving is None else serving.wrap(model), latents, params, serving)

    def forward(self, *args: Any, **kwargs: Any) -> "Observed":
        fit, call = self.fit, Call(args, kwargs)
        values, is_exporting = fit.latents.constrain(self.flat), torch.compiler.is_compiling()
        if fit.params.values and not fit.params.live and not is_exporting:  # As after loading.
            live = live_params(trace_at(fit.model, values, call))
            if missing := fit.params.values.keys() - live.keys():
                raise StateError(f"The model lacks the fitted parameters {sorted(missing)}.")
            fit.params = FittedParams(live, fit.params.values)
        context = _symbolic_lengths() if is_exporting else fit.params.applied()
        with context, unvalidated(), poutine.block(), _Observing(values) as observing:
            Bind(values, call, strict=False)(fit.model)(*args, **kwargs)
        if len(observing.sites) != 1:
            raise SWAGError(
                "predict() needs a model with one site besides its latents, and this one has "
                f"{[site['name'] for site in observing.sites]}. {_USE_PREDICTIVE}"
            )
        return Observed(observing.sites[0])

    def state(self) -> dict[str, Any]:
        fit = self.fit
        serving = fit.serving and fit.serving.state()
        return {"latents": fit.latents.state(), "params": fit.params.state(), "serving": serving}

    @classmethod
    def from_state(cls, state: dict[str, Any], model: Any) -> "ModelNetwork":
        model = unblocked(model.model if isinstance(model, FlatGuide) else model)
        device = _device_of(model) or torch.get_default_device()
        latents = Latents.from_state(state["latents"], device)
        serving = state["serving"] and Serving.from_state(state["serving"])
        return cls(model, latents, FittedParams.from_state(state["params"], device), serving)


def _device_of(model: Model) -> torch.device | None:
    held = [*model.parameters(), *model.buffers()] if hasattr(model, "buffers") else []  # type: ignore[attr-defined]
    return held[0].device if held else None


@contextmanager
def _symbolic_lengths() -> Iterator[None]:
    """Python's `len` would fix the number of rows in an exported graph, and plates call it.

    `torch.export` replaces `max` and `min` in the same way while it traces.
    """
    plain = builtins.len
    builtins.len = lambda x: x.shape[0] if isinstance(x, Tensor) and x.dim() else plain(x)
    try:
        yield
    finally:
        builtins.len = plain


@dataclass
class _Fit:
    model: Model
    latents: Latents
    params: FittedParams
    serving: Serving | None

    def __deepcopy__(self, memo: dict) -> "_Fit":
        return self


@dataclass(frozen=True)
class Observed:
    """A model's observed site in one run."""

    site: Message

    @property
    def distribution(self) -> Distribution:
        fn = self.site["fn"]
        return fn.base_dist if isinstance(fn, dist.MaskedDistribution) else fn


class _Observing(Messenger):
    """Finds the sites that are not latents, and spares them from being sampled."""

    def __init__(self, latents: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._latents = latents
        self.sites: list[Message] = []

    def _pyro_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            if (msg["fn"].subsample_size or msg["fn"].size) < msg["fn"].size and msg[
                "value"
            ] is None:
                raise SWAGError(
                    f"The plate '{msg['name']}' draws a subsample, so the predictions would be "
                    "for random rows. Call the model so that it uses all the rows that it is given."
                )
        elif msg["name"] not in self._latents and not is_derived(msg) and not is_factor(msg):
            self.sites.append(msg)
            if msg["value"] is None:
                is_index = isinstance(msg["fn"], torch.distributions.Categorical)
                like = next(iter(self._latents.values()))
                msg["value"] = like.new_zeros(
                    msg["fn"].shape(), dtype=torch.long if is_index else None
                )


class _SiteLikelihood(Likelihood):
    """The model's own, with the targets and masks that it gives its observed site."""

    name: ClassVar[str] = "custom"

    @property
    def spread_name(self) -> None:
        return None

    def select(self, outputs: Observed) -> Observed:
        return outputs

    def distribution(self, selected: Observed, spread: Any) -> Distribution:
        return selected.distribution

    def stacked_distribution(self, stacked: Any, spread: Any, scores: bool) -> None:
        return None

    def observed(self, selected: Observed, targets: Any) -> tuple[Any, Tensor | None]:
        site = selected.site
        if targets is not None or not site["is_observed"]:
            return targets, None
        if (entries := counted_entries(site)).all():
            return site["value"], None
        if not torch.equal(entries.sum(), counted(site).sum() * site["fn"].event_shape.numel()):
            raise SWAGError(f"'{site['name']}' is masked inside its events. {_USE_PREDICTIVE}")
        with forked_rng(entries.device):  # A masked value need not lie in the support.
            valid = selected.distribution.sample()
        return site["value"].to(valid).where(entries, valid), counted(site)


class ModelWeights(NetworkWeights):
    """The latents of a `ModelNetwork`. Each batch is the model's arguments, targets and all."""

    likelihood = _SiteLikelihood()

    def parser(self, labelled: bool = False, unpack: Unpack | None = None) -> BatchParser:
        return _ArgumentParser(self.network, unpack)


class _ArgumentParser(BatchParser):
    """Reads arrays and tables as the guide's fit did."""

    def __init__(self, network: Any, unpack: Unpack | None) -> None:
        self._model, latents = network.fit.model, network.fit.latents
        super().__init__(network, False, unpack, BatchForms(schema=latents.schema))
        known = (
            name for name in (*latents.others, *TARGET_KEYS) if name in latents.schema.categories
        )
        self.targets_name = next(known, "targets")

    def __call__(self, batch: Any, from_loader: bool = True) -> Batch:
        parsed = unpacked(self.unpack or (lambda whole: (whole, None)), batch)
        call = Arguments(self._model, parsed.args, parsed.kwargs, self.forms.schema).first()
        targets = parsed.targets
        return Batch(
            call.args, call.kwargs, None if targets is None else self.given_targets(targets, None)
        )
