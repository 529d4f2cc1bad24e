"""What one stage of a fit hands to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..core.gaussian import LowRankGaussian
from ..core.moments import RunningMoments

#: What a stage has to report, under the names of `FitReport`'s fields.
Info = dict[str, Any]


@dataclass(frozen=True)
class FitState:
    """A stage returns a new state, and leaves the one that it was given as it was.

    A checkpoint holds the first six fields. To resume, the whole recipe runs again from them, and
    each stage skips the work that they show to be done.

    Attributes:
        point: Where SGD stands, in the flat unconstrained latents.
        params: The flat values of the model's own parameters.
        step: SGD steps taken.
        moments: The snapshots of the latents, once collection has begun.
        reached_mode: Whether the search for a mode found one. None if there was no search.
        memo: Anything else that a stage needs in order to resume, as JSON values and tensors.
        gaussian: The best Gaussian so far. If it is None at the end of a recipe, the guide is the
            published estimator of `moments`.
        serving: For a network, how its dropout and BatchNorm layers are to predict.
        plan: For a network, the minibatches and held-out rows that its stages share.
    """

    point: Tensor
    params: Tensor
    step: int = 0
    moments: RunningMoments | None = None
    reached_mode: bool | None = None
    memo: Mapping[str, Any] = field(default_factory=dict)
    gaussian: LowRankGaussian | None = None
    serving: Any = None
    plan: Any = None

    def state(self) -> dict[str, Any]:
        return {
            "point": self.point,
            "params": self.params,
            "step": self.step,
            "moments": self.moments and self.moments.state(),
            "reached_mode": self.reached_mode,
            "memo": dict(self.memo),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "FitState":
        moments = state["moments"] and RunningMoments.from_state(state["moments"])
        return cls(**{**state, "moments": moments})
