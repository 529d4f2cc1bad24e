"""The map between named tensors and one flat vector."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from .errors import StateError, SWAGError
from .private import foreach_copy_


class FlatLayout:
    """Names and shapes, in order, of the tensors that make up a flat vector."""

    def __init__(self, shapes: Mapping[str, Sequence[int]]) -> None:
        self.shapes = {name: tuple(shape) for name, shape in shapes.items()}
        self.sizes = [math.prod(shape) for shape in self.shapes.values()]
        self.offsets = [0, *accumulate(self.sizes)]
        self.size = self.offsets[-1]

    def flatten(self, tensors: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
        """Copy `tensors`, in row-major order whatever their strides, into one vector."""
        self.check_shapes(tensors)
        if out is None:
            out = tensors[0].new_empty(self.size)
        with torch.no_grad():
            foreach_copy_(list(self.unflatten(out).values()), list(tensors))
        return out

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of `flat` by name. Leading dimensions are kept."""
        parts = flat.split(self.sizes, dim=-1)
        named = zip(self.shapes.items(), parts, strict=True)
        return {name: part.reshape(flat.shape[:-1] + shape) for (name, shape), part in named}

    def mask(self, names: Iterable[str], like: Tensor) -> Tensor:
        """A flat vector `like` that one, with ones in these tensors and zeros elsewhere."""
        parts = self.unflatten(mask := torch.zeros_like(like))
        for name in names:
            parts[name].fill_(1)
        return mask

    def name_at(self, index: int) -> str:
        """The name of the tensor that holds flat coordinate `index`."""
        return list(self.shapes)[bisect_right(self.offsets, index) - 1]

    def label(self, index: int) -> str:
        """A flat coordinate as the user would index it, such as ``weight[2, 0]``."""
        name = self.name_at(index)
        start = self.offsets[bisect_right(self.offsets, index) - 1]
        position = np.unravel_index(index - start, self.shapes[name])
        return f"{name}[{', '.join(map(str, position))}]" if position else name

    def check_shapes(self, tensors: Sequence[Tensor]) -> None:
        for (name, shape), tensor in zip(self.shapes.items(), tensors, strict=True):
            if tensor.shape != shape:
                raise SWAGError(
                    f"'{name}' has shape {tuple(tensor.shape)}, but had {shape} when collection "
                    "was set up. Make a new collector for the changed architecture."
                )

    def check_same(self, saved: "FlatLayout") -> None:
        """Raise `StateError`, naming the first difference, unless `saved` equals this layout."""
        if list(self.shapes.items()) == list(saved.shapes.items()):
            return
        differences = [
            f"'{name}' is {saved.shapes.get(name, 'absent')} in the saved state "
            f"and {self.shapes.get(name, 'absent')} here"
            for name in {**saved.shapes, **self.shapes}
            if saved.shapes.get(name) != self.shapes.get(name)
        ]
        detail = differences[0] if differences else "the tensors come in another order"
        raise StateError(
            f"The saved state is for a different architecture: {detail}. "
            "Load it into the model, and the choice of weights, that it was saved from."
        )

    def state(self) -> list:
        return [[name, list(shape)] for name, shape in self.shapes.items()]

    @classmethod
    def from_state(cls, state: list) -> "FlatLayout":
        return cls(dict(state))
