"""A fitted guide as a network's posterior: its latents are the weights, its model the network."""

import builtins
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from pyro import distributions as dist
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.distributions import Distribution

from ..core.errors import StateError, SWAGError
from ..core.mixture import Mixture
from ..core.randomness import forked_rng
from ..core.validation import unvalidated
from ..guides.flat_guide import FlatGuide, free_of_data
from ..models.calls import Arguments, Call
from ..models.log_joint import Bind, trace_at
from ..models.observations import counted, counted_entries
from ..models.params import FittedParams, live_params
from ..models.serving import Serving
from ..models.sites import Latents, Message, Model, is_derived, is_factor, unblocked
from ..networks.batches import TARGET_KEYS, Batch, BatchForms, BatchParser, Unpack, unpacked
from ..networks.draws import Draw, Drawing, Tuning
from ..networks.likelihoods import Custom
from ..networks.posterior import NetworkPosterior
from ..networks.weights import NetworkWeights

#: Draws are made in groups of about this many bytes, each dealt evenly among the components.
GROUP_BYTES = 256 << 20

_USE_PREDICTIVE = "Use FastPredictive, compare or to_arviz, which serve any model."


class GuidePosterior(NetworkPosterior):
    """What `predict` and `Predictor` make of a guide."""

    def __init__(self, guide: FlatGuide) -> None:
        found = guide.distribution()
        self._distribution = found if isinstance(found, Mixture) else Mixture([found])
        assert guide.latents is not None
        if guide.model is None:
            raise SWAGError("The guide was pickled without its model. Use save() and load().")
        serving = getattr(guide, "serving", None)
        network = ModelNetwork(unblocked(guide.model), guide.latents, guide.fitted_params, serving)
        self.weights, self.tuning = ModelWeights(network), Tuning()

    def _draws(self, wanted: Drawing) -> Iterator[Draw]:
        num_samples, generator, antithetic, _ = wanted
        if antithetic:
            raise SWAGError("A guide's draws cannot be mirrored. Leave out antithetic.")
        group = max(1, GROUP_BYTES // self.weights.reference().nbytes)
        for part, count, share in self._strata(num_samples):
            for start in range(0, count, group):
                for flat in part.draw(min(group, count - start), generator):
                    yield Draw(self.weights, flat, share / count, self.tuning, needs_refresh=False)

    def _strata(self, count: int) -> list[tuple[Mixture, int, float]]:
        """As in a collector, restarts get half of the draws, however small their share is."""
        (main, *rest), (share, *shares) = self._distribution.components, self._distribution.weights
        if count == 1 or not any(shares):
            return [(self._distribution, count, 1.0)]
        half = count // 2
        return [(Mixture([main]), count - half, share), (Mixture(rest, shares), half, 1 - share)]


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

    def forward(self, *args: Any, **kwargs: Any) -> SimpleNamespace:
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
        return SimpleNamespace(**observing.sites[0])  # One leaf, unlike a dict.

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

    def __getstate__(self) -> dict[str, Any]:
        if free_of_data(self.model) is None:
            raise SWAGError("The model holds data, or cannot be pickled. Use Predictor.save().")
        return vars(self)


class _Observing(Messenger):
    """Finds the sites that are not latents, and spares them from being sampled."""

    def __init__(self, latents: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._latents = latents
        self.sites: list[Message] = []

    def _pyro_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            plate = msg["fn"]
            if msg["value"] is None and (plate.subsample_size or plate.size) < plate.size:
                raise SWAGError(
                    f"The plate '{msg['name']}' draws a subsample, so the predictions would be "
                    "for random rows. Call the model so that it uses all the rows that it is given."
                )
        elif msg["name"] not in self._latents and not is_derived(msg) and not is_factor(msg):
            self.sites.append(msg)
            if msg["value"] is None:
                is_index = isinstance(msg["fn"], torch.distributions.Categorical)
                like = next(iter(self._latents.values()))
                dtype = torch.long if is_index else None
                msg["value"] = like.new_zeros(msg["fn"].shape(), dtype=dtype)


def _unmasked(site: SimpleNamespace) -> Distribution:
    return site.fn.base_dist if isinstance(site.fn, dist.MaskedDistribution) else site.fn


class _SiteLikelihood(Custom):
    """The model's own, with the targets and masks that it gives its observed site."""

    def observed(self, selected: SimpleNamespace, targets: Any) -> tuple[Any, Tensor | None]:
        site = vars(selected)
        if targets is not None or not site["is_observed"]:
            return targets, None
        if (entries := counted_entries(site)).all():
            return site["value"], None
        if not torch.equal(entries.sum(), counted(site).sum() * site["fn"].event_shape.numel()):
            raise SWAGError(f"'{site['name']}' is masked inside its events. {_USE_PREDICTIVE}")
        with forked_rng(entries.device):  # A masked value need not lie in the support.
            valid = _unmasked(selected).sample()
        return site["value"].to(valid).where(entries, valid), counted(site)


class ModelWeights(NetworkWeights):
    """The latents of a `ModelNetwork`. Each batch is the model's arguments, targets and all."""

    likelihood = _SiteLikelihood(_unmasked)

    def parser(self, labelled: bool = False, unpack: Unpack | None = None) -> BatchParser:
        return _ArgumentParser(self.network, unpack)


class _ArgumentParser(BatchParser):
    """Reads arrays and tables as the guide's fit did."""

    def __init__(self, network: Any, unpack: Unpack | None) -> None:
        self._model, latents = network.fit.model, network.fit.latents
        super().__init__(network, False, unpack, BatchForms(schema=latents.schema))
        names = (*latents.others, *TARGET_KEYS)
        self.targets_name = next((n for n in names if n in latents.schema.categories), "targets")

    def __call__(self, batch: Any) -> Batch:
        parsed = unpacked(self.unpack or (lambda whole: (whole, None)), batch)
        call = Arguments(self._model, parsed.args, parsed.kwargs, self.forms.schema).first()
        targets = None if parsed.targets is None else self.given_targets(parsed.targets, None)
        return Batch(call.args, call.kwargs, targets)
