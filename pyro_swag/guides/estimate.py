"""Everything that an `AutoSWAG` has learnt."""

from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from ..core.gaussian import LowRankGaussian
from ..core.moments import RunningMoments
from ..fitting.report import FitReport
from ..fitting.trajectory import Progress


@dataclass
class Estimate:
    """Attributes:
    moments: The snapshots.
    gaussian: The calibrated or refined Gaussian, which replaces the published estimator.
    progress: An unfinished `fit`.
    iterate: Where a `SWAGInference` loop stands, after `steps` steps.
    """

    moments: RunningMoments | None = None
    gaussian: LowRankGaussian | None = None
    report: FitReport | None = None
    progress: Progress | None = None
    iterate: Tensor | None = None
    steps: int = 0

    def state(self) -> dict[str, Any]:
        return {
            "moments": self.moments and self.moments.state(),
            "gaussian": self.gaussian and self.gaussian.state(),
            "report": self.report and asdict(self.report),
            "progress": self.progress and self.progress.state(),
            "iterate": self.iterate,
            "steps": self.steps,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Estimate":
        return cls(
            state["moments"] and RunningMoments.from_state(state["moments"]),
            state["gaussian"] and LowRankGaussian.from_state(state["gaussian"]),
            state["report"] and FitReport(**state["report"]),
            state["progress"] and Progress.from_state(state["progress"]),
            None if state["iterate"] is None else state["iterate"].clone().requires_grad_(),
            state["steps"],
        )

    def move_to(self, like: Tensor) -> None:
        if self.moments is not None and self.moments.count:
            self.moments.move_to(like)
        if self.gaussian is not None:
            self.gaussian = self.gaussian.to(like)
        if self.iterate is not None:
            self.iterate = self.iterate.detach().to(like).requires_grad_()
