"""The Frequent Directions sketch (Ghashami, Liberty, Phillips and Woodruff, 2016)."""

import torch
from torch import Tensor

from .linalg import column_blocks, precise, precise_gram


def shrink_(rows: Tensor, keep: int) -> None:
    """Compress `rows` into its first `keep` rows, in place.

    Every squared singular value is lowered by the largest one that is dropped, so the sketch
    never overstates the scatter in any direction.
    """
    squares, vectors = torch.linalg.eigh(precise_gram(rows))
    squares, vectors = squares.flip(0).clamp_min(0), vectors.flip(1)
    kept = squares[:keep]
    shrinkage = ((kept - squares[keep]) / kept.clamp_min(torch.finfo(kept.dtype).tiny)).sqrt()
    mixing = shrinkage[:, None] * vectors[:, :keep].T
    for block in column_blocks(rows):
        rows[:keep, block] = (mixing @ precise(rows[:, block])).to(rows)
