"""What an SVI loop has shown of the posterior: its draws, and the gradient at each."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

#: Steps in the newest block of the history. Fewer would not average out the draws' own noise.
BLOCK_STEPS = 16
#: Two blocks merge once they are this small a share of all newer steps, so that a few dozen blocks
#: cover any run, with edges about a third apart.
MERGED_SHARE = 0.5


@dataclass(frozen=True)
class Block:
    """The moments of some consecutive steps.

    Attributes:
        count: The number of draws, of which a step has one for each particle.
        mean: That of the draws, then that of the gradients.
        covariance: Their joint covariance matrix, or only its diagonal.
        scale: The mean of the scales that the draws were made with.
    """

    steps: int
    count: int
    mean: Tensor
    covariance: Tensor
    scale: Tensor

    @classmethod
    def of(cls, draws: Tensor, gradients: Tensor, scale: Tensor, is_dense: bool) -> "Block":
        """One step."""
        rows = torch.cat([draws, gradients], dim=1)
        gaps = rows - (mean := rows.mean(0))
        covariance = gaps.T @ gaps / len(rows) if is_dense else gaps.square().mean(0)
        return cls(1, len(rows), mean, covariance, scale)

    def __add__(self, other: "Block") -> "Block":
        count = self.count + other.count
        share, gap = other.count / count, other.mean - self.mean
        between = gap.outer(gap) if self.covariance.dim() == 2 else gap.square()
        return Block(
            self.steps + other.steps,
            count,
            self.mean.add(gap, alpha=share),
            self.covariance.lerp(other.covariance, share).add_(between, alpha=share * (1 - share)),
            self.scale.lerp(other.scale, share),
        )

    @property
    def draw(self) -> Tensor:
        return self.mean.chunk(2)[0]

    @property
    def gradient(self) -> Tensor:
        return self.mean.chunk(2)[1]

    @property
    def gradient_error(self) -> Tensor:
        """The standard error of `gradient`."""
        variances = self.covariance.diagonal() if self.covariance.dim() == 2 else self.covariance
        return (variances.chunk(2)[1] / self.count).sqrt()

    def state(self) -> dict[str, Any]:
        return dict(vars(self))


def extended(blocks: list[Block], step: Block, most_steps: float) -> list[Block]:
    """A history, newest block first, with one more step. Older blocks are longer."""
    if blocks and blocks[0].steps < BLOCK_STEPS:
        return [blocks[0] + step, *blocks[1:]]
    kept, newer = [step], 0
    for block in blocks:
        if newer + kept[-1].steps > most_steps:
            break
        if kept[-1].steps + block.steps <= MERGED_SHARE * newer:
            kept[-1] += block
        else:
            newer += kept[-1].steps
            kept.append(block)
    return kept


def settled_stretch(blocks: list[Block]) -> Block | None:
    """The longest run of last steps whose mean gradient is zero to within its noise.

    There is none while the optimiser is still on its way, when an average would only lag behind.
    """
    settled = None
    for stretch in accumulate(blocks):
        scores = (stretch.gradient / stretch.gradient_error).nan_to_num(0)
        if stretch.steps >= BLOCK_STEPS and scores.square().mean() < 1:
            settled = stretch
    return settled
