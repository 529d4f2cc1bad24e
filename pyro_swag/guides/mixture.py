"""MultiSWAG as a Pyro guide."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

from torch import Tensor

from ..core.errors import SWAGError, check_count
from ..core.files import Persistent
from ..core.mixture import Mixture
from ..fitting.result import Result
from ..models.sites import Model, init_dispersed
from .auto_swag import AutoSWAG
from .flat_guide import FlatGuide


class AutoMultiSWAG(FlatGuide, Persistent):
    """An equal mixture of independent `AutoSWAG` runs (Wilson and Izmailov, 2020).

    Runs that start in different basins keep different modes. Each run has the same weight, so a
    mode's weight is the share of runs that found it, not its posterior mass.

    Args:
        members: How many runs to make, or guides that are already made, fitted or not.
        options: Passed to each new `AutoSWAG`. By default, runs start far apart, in pairs on
            opposite sides of the prior's centre.
    """

    _kind = "AutoMultiSWAG"

    def __init__(self, model: Model, members: int | Sequence[AutoSWAG] = 4, **options: Any) -> None:
        super().__init__(model)
        if not isinstance(members, Sequence):
            members = _new_members(model, check_count("members", members), options)
        elif options or not members or not all(isinstance(m, AutoSWAG) for m in members):
            raise SWAGError("Give a number of members with options, or a list of AutoSWAG guides.")
        # A tuple, so that they are not submodules: each stays a guide in its own right.
        self.members = tuple(members)
        if all(member.latents is not None for member in self.members):
            self._adopt_members()

    @property
    def fit_seconds(self) -> float | None:
        times = [member.fit_seconds for member in self.members]
        return None if None in times else sum(time or 0.0 for time in times)

    @property
    def model(self) -> Model:
        """The model, as the first member serves it."""
        return self.members[0].model

    @property
    def is_fitted(self) -> bool:
        return all(member.is_fitted for member in self.members)

    @property
    def label(self) -> str:
        return f"Multi{self.members[0].label}"

    def fit(self, *args: Any, **kwargs: Any) -> Self:
        """Fit each member in turn, as `AutoSWAG.fit` does. Returns the guide."""
        for member in self.members:
            report = member.fit(*args, **kwargs).report
            if report is not None and report.interrupted:
                return self
            _check_no_params(member)
        self._adopt_members()
        return self

    @property
    def result(self) -> Result:
        if not self.is_fitted:
            return Result()
        return Result(mixture=Mixture([member.distribution() for member in self.members]))

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        for member in self.members:
            member._meet(args, kwargs)
        self._adopt_members()

    def _check_loaded(self, args: tuple, kwargs: dict[str, Any]) -> None:
        self._setup_prototype(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for member in self.members:
            member._apply(fn)
        return super()._apply(fn)

    def _adopt_members(self) -> None:
        first = self.members[0].latents
        for member in self.members:
            _check_no_params(member)
            if (
                first is None
                or member.latents is None
                or member.latents.layout.state() != first.layout.state()
            ):
                raise SWAGError("The members have different latents. Fit them all to one model.")
        assert first is not None
        self._adopt(first)
        self._is_unchecked = any(member._is_unchecked for member in self.members)

    def _state(self) -> dict[str, Any]:
        return {"members": [member._state() for member in self.members]}

    def _prepare_load(self, state: dict[str, Any]) -> Callable[[], None]:
        members = self.members
        if len(members) != len(state["members"]):
            members = tuple(AutoSWAG(self._source[0]) for _ in state["members"])
        commits = [
            m._prepare_load(saved) for m, saved in zip(members, state["members"], strict=True)
        ]

        def commit() -> None:
            for commit_member in commits:
                commit_member()
            self.members = members
            if all(member.latents is not None for member in members):
                self._adopt_members()

        return commit


def _new_members(model: Model, count: int, options: dict[str, Any]) -> list[AutoSWAG]:
    members = []
    offsets: dict[tuple[int, str], Tensor] = {}
    for number in range(count):
        own = {"init_loc_fn": partial(init_dispersed, offsets, number), **options}
        if options.get("checkpoint") is not None:
            own["checkpoint"] = f"{options['checkpoint']}.{number}"
        members.append(AutoSWAG(model, **own))
    return members


def _check_no_params(member: AutoSWAG) -> None:
    if member.fitted_params.values:
        raise SWAGError(
            f"The model has its own parameter, '{next(iter(member.fitted_params.values))}', and "
            "each run would need a different value of it. Give it a prior, or fix it."
        )
