"""The point that a `SWAGInference` loop moves, and its snapshots."""

from contextvars import ContextVar
from typing import Any

from pyro import distributions as dist
from torch import Tensor

from ..core.moments import RunningMoments
from ..fitting.result import Result

#: During a step of `SWAGInference`, the guides that have been called in it.
stepping: ContextVar[list[Any] | None] = ContextVar("stepping", default=None)


class Iterate:
    def __init__(self, point: Tensor, moments: RunningMoments, steps: int = 0) -> None:
        self.point, self.moments, self.steps = point.clone().requires_grad_(), moments, steps

    @property
    def parameters(self) -> dict[str, Tensor]:
        return {"iterate": self.point}

    def distribution(self) -> dist.Delta:
        return dist.Delta(self.point, event_dim=1)

    def collect(self) -> Result:
        self.moments.update([*self.moments.layout.unflatten(self.point.detach()).values()])
        return Result(self.moments)

    def follow(self, like: Tensor) -> None:
        self.point = self.point.detach().to(like).requires_grad_()

    def state(self) -> dict[str, Any]:
        return {"point": self.point, "steps": self.steps}
