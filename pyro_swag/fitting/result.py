"""What a fit leaves behind."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import Tensor

from ..core.gaussian import LowRankGaussian
from ..core.moments import RunningMoments
from ..models.serving import Serving
from .report import FitReport
from .state import FitState


@dataclass(frozen=True)
class Unfinished:
    """Where an interrupted fit stood, and the `Data.fingerprint` of what it was fitted to."""

    state: FitState
    fingerprint: Any


@dataclass(frozen=True)
class Result:
    """Everything that a guide has learnt about its own latents.

    Attributes:
        moments: The snapshots.
        gaussian: The calibrated Gaussian. If it is None, the posterior is a published estimator
            of `moments`.
        serving: For a network, how its dropout and BatchNorm layers are to predict.
    """

    moments: RunningMoments | None = None
    gaussian: LowRankGaussian | None = None
    report: FitReport | None = None
    unfinished: Unfinished | None = None
    serving: Serving | None = None

    @property
    def num_snapshots(self) -> int:
        return self.moments.count if self.moments else 0

    @property
    def is_empty(self) -> bool:
        return self.gaussian is None and not self.num_snapshots

    def to(self, like: Tensor) -> "Result":
        """The result on the device of `like`, and in its dtype."""
        if self.moments is not None and self.moments.count:
            self.moments.move_to(like)
        return replace(self, gaussian=self.gaussian and self.gaussian.to(like))

    def state(self) -> dict[str, Any]:
        unfinished = self.unfinished and {
            "state": self.unfinished.state.state(),
            "fingerprint": self.unfinished.fingerprint,
        }
        return {
            "moments": self.moments and self.moments.state(),
            "gaussian": self.gaussian and self.gaussian.state(),
            "report": self.report and asdict(self.report),
            "unfinished": unfinished,
            "serving": self.serving and self.serving.state(),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Result":
        saved = state["unfinished"]
        return cls(
            state["moments"] and RunningMoments.from_state(state["moments"]),
            state["gaussian"] and LowRankGaussian.from_state(state["gaussian"]),
            state["report"] and FitReport(**state["report"]),
            saved and Unfinished(FitState.from_state(saved["state"]), saved["fingerprint"]),
            state["serving"] and Serving.from_state(state["serving"]),
        )
