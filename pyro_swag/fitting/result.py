"""What a fit leaves behind."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import Tensor

from ..core.errors import StateError
from ..core.estimators import estimate
from ..core.gaussian import LowRankGaussian
from ..core.linalg import converted
from ..core.mixture import Empirical, Mixture
from ..core.moments import RunningMoments
from ..models.serving import Serving
from .report import FitReport


@dataclass(frozen=True)
class ChainDraws:
    """The draws of Markov chains. Each chain stays in one mode.

    Attributes:
        draws: The flat unconstrained latents, as (chains, draws, latents).
        stats: The sampler's statistics on the CPU, as (chains, draws), under ArviZ's names.
        weights: The posterior mass of each mode. The modes have equally many chains, in order.
    """

    draws: Tensor
    stats: dict[str, Tensor]
    weights: tuple[float, ...] = (1.0,)

    @property
    def by_mode(self) -> tuple[Tensor, ...]:
        """The draws of each mode's chains. R-hat and the ESS mean something only within one."""
        return self.draws.chunk(len(self.weights))

    @property
    def distribution(self) -> Empirical | Mixture:
        modes = [Empirical(draws.flatten(0, 1)) for draws in self.by_mode]
        return modes[0] if len(modes) == 1 else Mixture(modes, self.weights)

    def to(self, like: Tensor) -> "ChainDraws":
        return replace(self, draws=converted(self.draws, like))

    def leading(self, size: int) -> "ChainDraws":
        return replace(self, draws=self.draws[..., :size].contiguous())

    def state(self) -> dict[str, Any]:
        return {"draws": self.draws, "sample_stats": self.stats, "weights": self.weights}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "ChainDraws":
        draws, weights = state["draws"].to("cpu", copy=True), tuple(state.get("weights", (1.0,)))
        stats = {name: stat.to("cpu", copy=True) for name, stat in state["sample_stats"].items()}
        is_whole = draws.dim() == 3 and draws.numel() and weights and not len(draws) % len(weights)
        if not is_whole or any(stat.shape != draws.shape[:2] for stat in stats.values()):
            raise StateError("The saved state is damaged: some of its draws are missing.")
        if not draws.isfinite().all() or not all(weight > 0 for weight in weights):
            raise StateError("The saved state is damaged: it holds NaN or impossible values.")
        return cls(draws, stats, weights)


@dataclass(frozen=True)
class Unfinished:
    """Where an interrupted fit stood, as its recipe's `Progress.state`, and on which data."""

    state: dict[str, Any]
    fingerprint: Any


@dataclass(frozen=True)
class Result:
    """Everything that a guide has learnt about its own latents.

    Attributes:
        moments: The snapshots.
        gaussian: The main Gaussian. If it is None, that is a published estimator of `moments`.
        serving: For a network, how its dropout and BatchNorm layers are to predict.
        mixture: All the modes or restarts, if there is more than the main Gaussian.
        chains: The draws of Markov chains, if those ran.
    """

    moments: RunningMoments | None = None
    gaussian: LowRankGaussian | None = None
    report: FitReport | None = None
    unfinished: Unfinished | None = None
    serving: Serving | None = None
    mixture: Mixture | None = None
    chains: ChainDraws | None = None

    @property
    def distribution(self) -> Any:
        """What draws come from. None if that is a published estimator of `moments`."""
        return self.chains.distribution if self.chains else self.mixture or self.gaussian

    @property
    def main_gaussian(self) -> Any:
        """The calibrated Gaussian if there is one, and else the published one of the snapshots."""
        return self.gaussian or (self.moments and estimate(self.moments, "swag"))

    @property
    def source(self) -> str:
        """The name of `distribution`, as the report gives it."""
        return "chains" if self.chains else "mixture" if self.mixture else "gaussian"

    @property
    def num_snapshots(self) -> int:
        return self.moments.count if self.moments else 0

    @property
    def is_empty(self) -> bool:
        return self.distribution is None and not self.num_snapshots

    @property
    def is_finished(self) -> bool:
        is_interrupted = self.report is not None and self.report.verdict == "interrupted"
        return not self.is_empty and self.unfinished is None and not is_interrupted

    def to(self, like: Tensor) -> "Result":
        """The result on the device of `like`, and in its dtype."""
        if self.moments is not None and self.moments.count:
            self.moments.move_to(like)
        parts = {name: getattr(self, name) for name in ("gaussian", "mixture", "chains")}
        return replace(self, **{name: part.to(like) for name, part in parts.items() if part})

    def check_size(self, size: int) -> None:
        """Refuse a loaded result whose parts are not over `size` latents."""
        sizes = [part.event_shape[0] for part in (self.gaussian, self.mixture) if part]
        sizes += [self.chains.draws.shape[2]] if self.chains else []
        sizes += [self.moments.layout.size] if self.moments else []
        if any(found != size for found in sizes):
            raise StateError(f"The saved state is damaged: its posterior is not of {size} latents.")

    def state(self) -> dict[str, Any]:
        return {
            "moments": self.moments and self.moments.state(),
            "gaussian": self.gaussian and self.gaussian.state(),
            "report": self.report and asdict(self.report),
            "unfinished": self.unfinished and dict(vars(self.unfinished)),
            "serving": self.serving and self.serving.state(),
            "mixture": self.mixture and self.mixture.state(),
            "chains": self.chains and self.chains.state(),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Result":
        def read(key: str, reader: Any) -> Any:
            return reader(state[key]) if state.get(key) else None

        return cls(
            read("moments", RunningMoments.from_state),
            read("gaussian", LowRankGaussian.from_state),
            read("report", FitReport.from_state),
            read("unfinished", lambda saved: Unfinished(**saved)),
            read("serving", Serving.from_state),
            read("mixture", Mixture.from_state),
            read("chains", ChainDraws.from_state),
        )
