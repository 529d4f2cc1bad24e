"""A model whose local latents come from a guide, which leaves only its global ones to fit."""

from functools import partial
from typing import Any

from pyro import poutine
from pyro.distributions import TorchDistribution
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from .sites import Message, Model


def with_locals_from(guide: Model, model: Model, names: frozenset[str]) -> Model:
    """`model`, with the sites `names` drawn from `guide` and its parameters held fixed.

    Each such site is scored by log p − log q, so the mean log density is the local part of the
    ELBO, as a function of the global latents.
    """
    return partial(_run, guide, model, names)


def _run(guide: Model, model: Model, names: frozenset[str], *args: Any, **kwargs: Any) -> Any:
    with poutine.block(hide_types=["param"]), _Locals(partial(guide, *args, **kwargs), names):
        return model(*args, **kwargs)


class _Locals(Messenger):
    """Runs the guide just before a subsampled plate opens, given all that has been sampled."""

    def __init__(self, guide: Model, names: frozenset[str]) -> None:
        super().__init__()
        self.guide, self.names = guide, names
        self.seen: dict[str, Tensor] = {}
        self.drawn: dict[str, Message] = {}

    def _pyro_post_sample(self, msg: Message) -> None:
        self.seen[msg["name"]] = msg["value"]
        if site_is_subsample(msg) and len(msg["value"]) < msg["fn"].size and not self.drawn:
            with poutine.block():
                trace = poutine.trace(poutine.condition(self.guide, self.seen)).get_trace()
            self.drawn = dict(trace.nodes)

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.names:
            site = self.drawn[msg["name"]]
            msg["fn"] = _Ratio(msg["fn"], site["fn"])
            msg["value"], msg["is_observed"] = site["value"], True


class _Ratio(TorchDistribution):
    arg_constraints: dict[str, Any] = {}

    def __init__(self, prior: Any, posterior: Any) -> None:
        self.prior, self.posterior = prior, posterior
        super().__init__(prior.batch_shape, prior.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.prior.support

    def log_prob(self, value: Tensor) -> Tensor:
        return self.prior.log_prob(value) - self.posterior.log_prob(value)
