"""Equal mixtures of network posteriors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..core.errors import StateError, SWAGError, check_count, warn
from ..core.files import Persistent
from ..core.mixture import Mixture as FlatMixture
from .collector import SWAG
from .likelihoods import Likelihood
from .posterior import Draw, NetworkPosterior, Tuning, agreed_likelihood, deal
from .tuning import Tunable
from .variants import Variant


class Mixture(Tunable):
    """Gives each member the same weight, however the draws divide among them.

    Until the mixture itself is tuned, each member's own tuning applies.
    """

    def __init__(self, members: Sequence[NetworkPosterior]) -> None:
        self.members = list(members)
        if not self.members:
            raise SWAGError("A mixture needs at least one member.")
        self.weights = self.members[0].weights
        self.tuning = Tuning()
        self._has_published_width = any(isinstance(member, Variant) for member in self.members)

    @property
    def default_scales(self) -> tuple[float, float]:
        return self.members[0].default_scales

    def draws(
        self,
        num_samples: int,
        generator: torch.Generator | None = None,
        antithetic: bool = False,
        tuning: Tuning | None = None,
    ) -> Iterator[Draw]:
        each, extra = divmod(num_samples, len(self.members))
        for number, member in enumerate(self.members):
            count = max(1, each + (number < extra))
            for draw in member.draws(count, generator, antithetic, self._shared(tuning)):
                yield replace(draw, share=draw.share / len(self.members))

    def posterior(self, *, tuning: Tuning | None = None) -> Distribution:
        """The mixture over the flat weights. The members must share one architecture."""
        self._check_one_layout()
        return FlatMixture([m.posterior(tuning=self._shared(tuning)) for m in self.members])

    def _equal_draws(
        self, count: int, generator: torch.Generator | None, tuning: Tuning | None = None
    ) -> Iterator[Draw]:
        counts = deal(count, [1] * len(self.members), generator)
        for member, own in zip(self.members, counts, strict=True):
            yield from member._equal_draws(own, generator, self._shared(tuning))

    def _known_likelihood(self) -> Likelihood | None:
        members = (member._known_likelihood() for member in self.members)
        return super()._known_likelihood() or agreed_likelihood(members, "members")

    def _shared(self, tuning: Tuning | None) -> Tuning | None:
        return tuning or (None if self.tuning == Tuning() else self.tuning)

    def _check_one_layout(self) -> None:
        if any(m.weights.layout.shapes != self.weights.layout.shapes for m in self.members):
            raise SWAGError(
                "The members have different architectures, so their weights have no common "
                "distribution. predict() still averages them."
            )
        if len({member.weights.reference().device for member in self.members}) > 1:
            raise SWAGError(
                "The members are on different devices. Move their networks to one device for a "
                "common distribution. predict() averages them where they are."
            )


class MultiSWAG(Mixture, Persistent):
    """A mixture of collectors from independent training runs (Wilson and Izmailov, 2020).

    It serves `predict`, `tune`, `compare`, `save` and `load` as one collector does.
    """

    _kind = "MultiSWAG"
    _tuning: Tuning
    _tuned_at: list[int]

    def __init__(self, members: Sequence[SWAG]) -> None:
        Persistent.__init__(self)
        self._collectors = list(members)
        if not all(isinstance(member, SWAG) for member in self._collectors):
            raise SWAGError("MultiSWAG takes SWAG collectors. For Pyro models, use AutoMultiSWAG.")
        Mixture.__init__(self, self._collectors)

    @property
    def tuning(self) -> Tuning:
        if self._tuned_at != self._counts() and self._tuning != Tuning():
            self._tuning = Tuning()
            warn("New snapshots outdate what tune() chose, so it was reset. Tune again.")
        return self._tuning

    @tuning.setter
    def tuning(self, tuning: Tuning) -> None:
        self._tuning, self._tuned_at = tuning, self._counts()

    def sample(self, n: int = 1, generator: torch.Generator | None = None) -> Tensor:
        """`n` draws of the flat weights, each from a member chosen at random."""
        mixture = self.posterior()
        assert isinstance(mixture, FlatMixture)
        return mixture.draw(check_count("The number of draws", n), generator)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Serves `to`, `cpu`, `double` and the like."""
        for member in self._collectors:
            member._apply(fn)
        return self

    def _counts(self) -> list[int]:
        return [member.num_snapshots for member in self._collectors]

    def _state(self) -> dict[str, Any]:
        return {"members": [m._state() for m in self._collectors], "tuning": asdict(self.tuning)}

    def _prepare_load(self, state: dict[str, Any]) -> Callable[[], None]:
        if len(state["members"]) != len(self.members):
            raise StateError(
                f"The saved mixture has {len(state['members'])} members, and this one has "
                f"{len(self.members)}. Make a MultiSWAG with as many collectors."
            )
        pairs = zip(self._collectors, state["members"], strict=True)
        commits = [member._prepare_load(saved) for member, saved in pairs]
        tuning = Tuning(**state["tuning"])

        def commit() -> None:
            for commit_member in commits:
                commit_member()
            self.tuning = tuning

        return commit
