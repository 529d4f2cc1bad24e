"""Optimisers for flat weights, whose rates differ from coordinate to coordinate."""

from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..core.layout import FlatLayout

#: Adam's momentum, and the share that its second moment forgets a step (Kingma and Ba, 2015).
MOMENTUM, FORGETTING = 0.9, 0.001
#: A new optimiser's rate rises over this many steps, while it learns the size of the gradients.
RAMP_STEPS = 10
#: Those two for a statistical model, which must soon forget a distant start's enormous gradients.
BRISK = 0.05, 1

#: Muon whitens a matrix's rows in blocks of this many, so that its cost for each weight is fixed.
BLOCK = 32
#: The quintic of Jordan et al. (2024), and how often it is applied. Each time it raises small
#: singular values 3.4-fold, and holds the others near one.
QUINTIC, WHITENING_STEPS = (3.4445, -4.775, 2.0315), 4
#: The root mean square of Muon's steps, in units. Adam's are about as large.
STEP_SIZE = 0.3


class Stepper(Protocol):
    def step(self, point: Tensor, gradient: Tensor, factor: float) -> None:
        """Update `point` in place, at `factor` times the usual rate."""


class Decaying(NamedTuple):
    """Decoupled weight decay (Loshchilov and Hutter, 2019), by these shares of the way a step."""

    stepper: Stepper
    means: Tensor
    shares: Tensor

    def step(self, point: Tensor, gradient: Tensor, factor: float) -> None:
        self.stepper.step(point.lerp_(self.means, factor * self.shares), gradient, factor)


class Adam:
    """Adam at a multiple of `units` for each coordinate, which torch's cannot have.

    That one also takes longer than a small model's whole gradient.
    """

    def __init__(self, units: Any, forgetting: float = FORGETTING, ramp: int = RAMP_STEPS) -> None:
        self.units, self._forgetting, self._ramp, self._count = units, forgetting, ramp, 0

    def step(self, point: Tensor, gradient: Tensor, factor: float) -> None:
        """Update `point` in place, at a rate of `factor` units."""
        if not self._count:
            self._first, self._second, self._work = (torch.zeros_like(point) for _ in range(3))
        self._count += 1
        # Weights of 1/count at first do the work of bias correction.
        self._first.lerp_(gradient, max(1 - MOMENTUM, 1 / self._count))
        weight = max(self._forgetting, 1 / self._count)
        self._second.mul_(1 - weight).addcmul_(gradient, gradient, value=weight)
        root = torch.add(self._second, 1e-30, out=self._work).sqrt_()
        rate = factor * min(1.0, self._count / self._ramp)
        point.sub_(torch.div(self._first, root, out=root).mul_(self.units), alpha=rate)


class Muon:
    """Muon (Jordan et al., 2024) for the named matrices and kernels, and Adam for the rest.

    A gradient matrix has a few strong directions, and Adam moves mostly along those. Muon moves as
    far along the weak ones, and so needs far fewer steps. It trains one point, of shape (1, P).
    torch's own takes no kernels, and its cost for each weight grows with a layer's width.
    """

    def __init__(self, units: Tensor, layout: FlatLayout, matrices: Collection[str]) -> None:
        self.units, self._count = units, 0
        self._others = (1 - layout.mask(matrices, units[0])).nonzero()[:, 0]
        self._adam = Adam(units[:, self._others])
        self._momentum, self._work = torch.zeros_like(units), torch.zeros_like(units)
        parts = layout.unflatten(self._work[0])
        views = (parts[name].flatten(1) for name in matrices)
        self._matrices = [view.T if len(view) > view.shape[1] else view for view in views]
        shapes = ((-(-len(view) // BLOCK), BLOCK, view.shape[1]) for view in self._matrices)
        self._blocks = [units.new_zeros(shape) for shape in shapes]

    def step(self, point: Tensor, gradient: Tensor, factor: float) -> None:
        """Update `point` in place, at a rate of `factor` units."""
        others, self._count = point.index_select(1, self._others), self._count + 1
        self._adam.step(others, gradient.index_select(1, self._others), factor)
        if self._matrices:
            self._momentum.lerp_(gradient, 1 - MOMENTUM)
            torch.lerp(self._momentum, gradient, 1 - MOMENTUM, out=self._work)  # Nesterov's.
            with torch.autocast(point.device.type, enabled=False):
                self._whiten()
            rate = STEP_SIZE * factor * min(1.0, self._count / RAMP_STEPS)
            point.addcmul_(self._work, self.units, value=-rate)
        point.index_copy_(1, self._others, others)

    def _whiten(self) -> None:
        """All the blocks' Gram matrices have one shape, so that they can iterate together."""
        for matrix, blocks in zip(self._matrices, self._blocks, strict=True):
            blocks.flatten(0, 1)[: len(matrix)] = matrix
        gram, (a, b, c) = torch.cat([blocks @ blocks.mT for blocks in self._blocks]), QUINTIC
        scale = (gram.diagonal(0, 1, 2).sum(1)[:, None, None] + 1e-30).rsqrt()
        eye = torch.eye(BLOCK, dtype=gram.dtype, device=gram.device)
        gram, roots = gram * scale * scale, eye * scale
        for _ in range(WHITENING_STEPS):
            factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c).add_(eye, alpha=a)
            gram, roots = factor @ gram @ factor, factor @ roots
        own = roots.split([len(blocks) for blocks in self._blocks])
        for matrix, blocks, root in zip(self._matrices, self._blocks, own, strict=True):
            white = (root @ blocks).flatten(0, 1)[: len(matrix)]
            torch.mul(white, matrix.shape[1] ** 0.5, out=matrix)
