"""What an unfitted guide does under stock SVI.

The user's optimiser moves a mean and a scale, exactly as it would move `AutoNormal`'s. Meanwhile
the learner averages them, and regresses the gradient at each draw on the draw, which gives the
correlations that a scale cannot hold.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from ..core.gaussian import LowRankGaussian
from ..core.layout import FlatLayout
from ..core.linalg import precise
from ..core.moments import RunningMoments
from ..core.private import tree_map_only
from ..fitting.curvature import DENSE_LIMIT
from ..fitting.history import BLOCK_STEPS, Block, extended, settled_stretch
from ..fitting.options import FitOptions
from ..fitting.regression import ARRIVED, centred, regress, wide_rows
from ..fitting.report import FitReport
from ..fitting.result import Result
from .tapped import Tapped

#: A regression may use this last share of a run. In the first third the optimiser was arriving.
REGRESSED_SHARE = 2 / 3
#: A large model averages at most this last share. A network's units keep changing their roles, so
#: an average over longer predicts worse than the last iterate.
AVERAGED_SHARE = 1 / 4
#: The correlations that draws are made with are renewed whenever the run has grown by this factor.
RENEWAL_GROWTH = 1.15
#: Snapshots taken while the run doubles in length. The guide reports the last two doublings.
SNAPSHOTS_PER_DOUBLING = 16


class Learner:
    """The state of one such loop.

    Attributes:
        parameters: What the optimiser moves.
        rows: The low-rank factor that draws are made with.
        frame: In a large model, the scales and directions in which `projected` is measured. The
            directions are those of the iterates' deviations.
        snapshots: Of the iterate, since the last doubling of the steps but one, and since the last.
    """

    def __init__(self, layout: FlatLayout, start: Tensor, options: FitOptions) -> None:
        self.layout, self.rank, self.sketch = layout, options.rank, options.sketch
        scale = torch.full_like(start, options.init_scale)
        self.parameters = {
            "iterate": nn.Parameter(start.clone()),
            "unconstrained_scale": nn.Parameter(scale + torch.log(-torch.expm1(-scale))),
        }
        self.rows = start.new_zeros(0, layout.size)
        self.steps = self.renewed_at = self._reported = 0
        self.blocks: list[Block] = []
        self.frame: list[Tensor] = []
        self.projected: Block | None = None
        self.snapshots = [self._no_snapshots(), self._no_snapshots()]
        self.snapshots[0].check_memory(start)

    @property
    def is_dense(self) -> bool:
        return self.layout.size <= DENSE_LIMIT

    def distribution(self) -> Tapped:
        """The Gaussian around the current iterate."""
        gaussian = LowRankGaussian(self.parameters["iterate"], self.rows, self._scale().square())
        return Tapped(gaussian, self._record)

    @torch.no_grad()
    def news(self) -> Result | None:
        """The result so far, if there have been steps since this was last asked."""
        if self.steps == self._reported:
            return None
        self._reported = self.steps
        gaussian, is_converged = self._estimate()
        if gaussian is None:
            iterate = self.parameters["iterate"].detach().clone()
            gaussian = LowRankGaussian(iterate, self.rows, self._scale().square())
        moments = self.snapshots[0]
        report = FitReport(
            is_converged,
            calibration="dense" if self.is_dense else "subspace",
            num_snapshots=moments.count,
            steps=self.steps,
            recipe="svi",
        )
        return Result(moments, gaussian.to(self.rows), report)

    def follow(self, like: Tensor) -> None:
        """Move all else to where the parameters now are."""
        self.load(self.state())

    def state(self) -> dict[str, Any]:
        return {
            "parameters": {name: tensor.detach() for name, tensor in self.parameters.items()},
            "rows": self.rows,
            "steps": [self.steps, self.renewed_at],
            "blocks": [block.state() for block in self.blocks],
            "frame": self.frame,
            "projected": self.projected and self.projected.state(),
            "snapshots": [moments.state() for moments in self.snapshots],
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], options: FitOptions) -> "Learner":
        layout = FlatLayout.from_state(state["snapshots"][0]["layout"])
        learner = cls(layout, state["parameters"]["iterate"], options)
        learner.load(state)
        return learner

    def load(self, state: dict[str, Any]) -> None:
        """Take over a state in place, so that an optimiser which holds the parameters goes on."""
        like = self.parameters["iterate"].detach()

        def block(saved: dict[str, Any], like: Tensor) -> Block:
            return Block(**tree_map_only(Tensor, lambda tensor: tensor.to(like), saved))

        for name, parameter in self.parameters.items():
            parameter.data.copy_(state["parameters"][name])
        self.rows, (self.steps, self.renewed_at) = state["rows"].to(like), state["steps"]
        self._reported = self.steps
        self.blocks = [block(saved, self._working(like)) for saved in state["blocks"]]
        self.frame = [tensor.to(like) for tensor in state["frame"]]
        self.projected = state["projected"] and block(state["projected"], precise(like[:0]))
        self.snapshots = [RunningMoments.from_state(saved) for saved in state["snapshots"]]

    def _scale(self) -> Tensor:
        return softplus(self.parameters["unconstrained_scale"])

    def _working(self, tensor: Tensor) -> Tensor:
        return precise(tensor) if self.is_dense else tensor

    def _estimate(self) -> tuple[LowRankGaussian | None, bool]:
        """A better Gaussian than the optimiser's own, if there is one, and whether it is sure."""
        settled = settled_stretch(self.blocks)
        if self.is_dense:
            # Where the gradient is linear, the regression can do without the optimiser's arrival.
            stretch = settled or sum(self.blocks[1:], self.blocks[0])
            regression = regress(stretch, self._averaged(stretch))
            if (gaussian := centred(stretch, regression)) is not None:
                return gaussian, True
            return (regression.gaussian if settled else None), False
        if settled is None:
            return None, False
        pull = (settled.gradient.abs() - 3 * settled.gradient_error) * settled.scale
        return self._averaged(settled), bool(pull.max() < ARRIVED)

    def _averaged(self, stretch: Block) -> LowRankGaussian:
        return LowRankGaussian(stretch.draw, self._working(self.rows), stretch.scale.square())

    @torch.no_grad()
    def _record(self, draws: Tensor, gradients: Tensor) -> None:
        self.steps += 1
        working = self._working
        step = Block.of(working(draws), working(gradients), working(self._scale()), self.is_dense)
        share = REGRESSED_SHARE if self.is_dense else AVERAGED_SHARE
        self.blocks = extended(self.blocks, step, share * self.steps)
        if self.frame:
            scale, directions = self.frame
            along = precise(draws / scale @ directions.T), precise(gradients * scale @ directions.T)
            step = Block.of(*along, torch.ones_like(along[0][0]), True)
            self.projected = self.projected + step if self.projected else step
        last_doubling = 1 << (self.steps.bit_length() - 1)
        if self.steps % max(1, last_doubling // SNAPSHOTS_PER_DOUBLING) == 0:
            iterate = self.layout.unflatten(self.parameters["iterate"].detach())
            for moments in self.snapshots:
                moments.update(list(iterate.values()))
        if self.steps == last_doubling >= 2 * SNAPSHOTS_PER_DOUBLING:
            self.snapshots = [self.snapshots[1], self._no_snapshots()]
            if not self.is_dense:
                self._renew_subspace()
        is_due = self.steps >= self.renewed_at * RENEWAL_GROWTH + BLOCK_STEPS
        if self.is_dense and is_due:
            gaussian, self.renewed_at = self._estimate()[0], self.steps
            self.rows = self.rows[:0] if gaussian is None else wide_rows(gaussian).to(self.rows)

    def _renew_subspace(self) -> None:
        """Widen along the directions that have been measured, and measure the iterates' next."""
        if (measured := self.projected) is not None:
            scale, directions = self.frame
            guess = LowRankGaussian.diagonal(measured.draw, measured.scale)
            vectors, widths, _ = torch.linalg.svd(regress(measured, guess).gaussian.root)
            rows = (vectors.T * (widths.square() - 1).sqrt()[:, None])[widths > 1]
            self.rows = rows.to(scale) @ directions * scale
        scale = self._scale()
        deviations = torch.cat([self.rows, self.snapshots[0].rows.to(scale)]) / scale
        directions = torch.linalg.svd(deviations, full_matrices=False).Vh[: self.rank]
        self.frame, self.projected = [scale, directions], None

    def _no_snapshots(self) -> RunningMoments:
        return RunningMoments(self.layout, self.rank, sketch=self.sketch)
