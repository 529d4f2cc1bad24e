"""MultiSWAG as a Pyro guide."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

from ..core.errors import SWAGError, TooLargeError, check_count
from ..core.mixture import Mixture
from ..fitting.options import FitOptions
from ..fitting.report import FitReport
from ..fitting.result import Result
from ..fitting.search import TRAJECTORIES
from ..models.sites import Model
from .auto_swag import AutoSWAG

MOST_MEMBERS = 10_000


class AutoMultiSWAG(AutoSWAG):
    """A weighted mixture of SWAG runs (Wilson and Izmailov, 2020).

    With a number of members it is `AutoSWAG`, which mixes many trajectories already.

    Args:
        members: The least number of trajectories, or guides of the same data that are already
            made, fitted or not. Their modes are weighted by mass, and networks equally.
        options: As for `AutoSWAG`.
    """

    _kind = "AutoMultiSWAG"

    def __init__(self, model: Model, members: int | Sequence[AutoSWAG] = 4, **options: Any) -> None:
        super().__init__(model, **options)
        # A tuple, so that they are not submodules: each stays a guide in its own right.
        self._given: tuple[AutoSWAG, ...] = ()
        self._mixed: dict[str, Any] | None = None
        self._count = 1
        if not isinstance(members, Sequence):
            self._count = check_count("members", members)
            if self._count > MOST_MEMBERS:
                raise TooLargeError(f"members={members:,} is over the limit of {MOST_MEMBERS:,}.")
        elif options or not members or not all(isinstance(m, AutoSWAG) for m in members):
            raise SWAGError("Give a number of members with options, or a list of AutoSWAG guides.")
        elif all(member.result.is_finished for member in members):
            self._mix(_checked(members))
        else:
            self._given = tuple(members)

    @property
    def members(self) -> tuple[AutoSWAG, ...]:
        """The guides that were given, or else one for the Gaussian of each mode."""
        result = self.result
        if self._given or not result.is_finished:
            return self._given
        if result.mixture is None or self.report.recipe == "network":
            return (self.variant("gaussian"),)
        guides = [self.variant("gaussian") for _ in result.mixture.components]
        parts = zip(guides, result.mixture.components, self.report.mode_weights, strict=True)
        for guide, gaussian, weight in parts:
            report = replace(guide.report, log_evidence=self.report.log_evidence + math.log(weight))
            guide._replace_result(Result(gaussian=gaussian, report=report))
        return tuple(guides)

    @property
    def label(self) -> str:
        return f"Multi{self._given[0].label if self._given else super().label}"

    def fit(self, *args: Any, **kwargs: Any) -> Self:
        """As `AutoSWAG.fit`. Members that were given are fitted in turn."""
        if not (members := self._given):
            return super().fit(*args, **kwargs)
        for member in members:
            if not member.fit(*args, **kwargs).result.is_finished or member._interrupted:
                return self
        self._mix(_checked(members))
        self._remember(args, kwargs)
        return self

    def _options_for(self, recipe: str) -> FitOptions:
        options = super()._options_for(recipe)
        if options.restarts is None and (recipe == "network" or self._count > TRAJECTORIES):
            return replace(options, restarts=self._count - 1)
        return options

    def _mix(self, members: Sequence[AutoSWAG], are_equal: bool = False) -> None:
        are_equal |= any(not m.report or m.report.log_evidence is None for m in members)
        parts = [member.distribution() for member in members]
        mixture = Mixture(parts) if are_equal else _by_mass(members)
        main = max(members, key=lambda member: 0 if are_equal else member.report.log_evidence)
        assert main.latents is not None
        self._adopt(main.latents)
        self._is_unchecked = any(member._is_unchecked for member in members)
        report = _joint_report(members, mixture, are_equal)
        result = Result(gaussian=main.get_posterior(), report=report, serving=main.serving)
        self._replace_result(replace(result, mixture=mixture))
        # The members' states as they are now, since they may go on to other fits.
        self._mixed = {"members": [member._state() for member in members], "equal": are_equal}
        self._given = tuple(members)

    def _replace_result(self, result: Result) -> None:
        super()._replace_result(result)
        self._given, self._mixed = (), None

    def _state(self) -> dict[str, Any]:
        if self._mixed or not self._given:
            return self._mixed or super()._state()
        return {"members": [member._state() for member in self._given], "equal": False}

    def _prepare_load(self, state: dict[str, Any]) -> Callable[[], None]:
        if "members" not in state:
            return super()._prepare_load(state)
        members = [AutoSWAG(self._source[0]) for _ in state["members"]]
        for member, saved in zip(members, state["members"], strict=True):
            member._prepare_load(saved)()
        is_fitted = all(member.result.is_finished for member in members)
        if is_fitted:
            _check_same_latents([*members, self] if self.latents else members)

        def commit() -> None:
            if is_fitted:
                self._mix(members, state.get("equal", True))  # Formats 1 and 2 had equal weights.
            else:
                self._replace_result(Result())
                self._given = tuple(members)

        return commit


def _checked(members: Sequence[AutoSWAG]) -> Sequence[AutoSWAG]:
    _check_same_latents(members)
    for member in members:
        if member.fitted_params.values:
            raise SWAGError(
                f"The model has its own parameter, '{next(iter(member.fitted_params.values))}', "
                "and each member would need a different value of it. Give it a prior, or fix it."
            )
        if member.serving is not None and member.serving.statistics:
            raise SWAGError(
                "BatchNorm's statistics belong to one run, so such guides cannot be mixed. Use "
                "AutoSWAG, whose restarts share them."
            )
    return members


def _check_same_latents(guides: Sequence[AutoSWAG]) -> None:
    layouts = [guide.latents and guide.latents.layout.state() for guide in guides]
    if any(layout != layouts[0] for layout in layouts):
        raise SWAGError("The members have different latents. Fit them all to one model.")


def _by_mass(members: Sequence[AutoSWAG]) -> Mixture:
    """Every mode of every member. Those that found the same mode share its mass."""
    parts, masses = list[Any](), list[float]()
    for member in members:
        whole = member.distribution()
        is_mixed = isinstance(whole, Mixture) and member.result.source != "gaussian"
        modes = whole if is_mixed else Mixture([whole])
        parts += modes.components
        masses += [member.report.log_evidence + math.log(weight) for weight in modes.weights]

    def coincide(first: Any, second: Any) -> bool:
        return bool(((first.mean - second.mean).abs() <= first.stddev + second.stddev).all())

    weights = [
        math.exp(mass - max(masses)) / sum(coincide(part, other) for other in parts)
        for part, mass in zip(parts, masses, strict=True)
    ]
    kept = [number for number, weight in enumerate(weights) if weight > 0]
    return Mixture([parts[number] for number in kept], [weights[number] for number in kept])


def _joint_report(members: Sequence[AutoSWAG], mixture: Mixture, are_equal: bool) -> FitReport:
    """The least trusted member's report. Equal weights are a guess that nothing has checked."""
    reports = [member.report or FitReport(False) for member in members]
    report = copy.deepcopy(min(reports, key=lambda each: (False, None, True).index(each.trusted)))
    if report.trusted:
        report.chains, report.suspect_sites, report.checked = None, [], not are_equal
    report.source, report.mode_weights = "mixture", mixture.weights
    report.seconds = sum(each.seconds for each in reports)
    report.elbo = report.pareto_k = report.log_evidence = None
    return report
