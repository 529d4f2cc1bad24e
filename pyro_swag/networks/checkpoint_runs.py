"""Noticing a checkpoint that does not belong to the same run as the others."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ..core.errors import warn
from ..core.layout import FlatLayout

#: How many weights of each checkpoint are compared. Distances between samples of this size are
#: within a few percent of the true ones, and a thousand checkpoints need 32 MB.
SAMPLED_WEIGHTS = 8192
#: Checkpoints of one run form a chain whose links change in length gradually, as the learning
#: rate does. A link this many times longer than every shorter one joins two runs. A tenfold drop
#: in the rate shortens the links of a settled run by about √10, which stays below it.
GAP_RATIO = 4.0
#: The weight matrices of independently initialised networks are nearly orthogonal, and those of
#: neighbouring checkpoints nearly parallel. This cosine lies halfway between the two.
LEAST_COSINE = 0.5


class RunCheck:
    """Keeps the same small sample of every checkpoint's weights, and compares them at the end."""

    def __init__(self, layout: FlatLayout) -> None:
        count = min(layout.size, SAMPLED_WEIGHTS)
        chosen = np.sort(np.random.default_rng(0).choice(layout.size, count, replace=False))
        parts = np.split(chosen, np.searchsorted(chosen, layout.offsets[1:-1]))
        self.indices = [part - start for part, start in zip(parts, layout.offsets, strict=False)]
        # Biases and normalisation scales start alike in every run, so they tell nothing.
        is_matrix = [len(shape) > 1 for shape in layout.shapes.values()]
        self.in_matrix = np.repeat(is_matrix, [len(part) for part in parts])
        self.labels: list[str] = []
        self.samples: list[np.ndarray] = []
        self.progress: tuple[int, ...] = ()

    def add(self, label: str, progress: tuple[int, ...], tensors: Sequence[Tensor]) -> bool:
        """Note a checkpoint. False if it repeats the one before, as Lightning's last.ckpt does."""
        parts = [
            tensor.detach().reshape(-1)[torch.as_tensor(index, device=tensor.device)].float().cpu()
            for tensor, index in zip(tensors, self.indices, strict=True)
        ]
        sample = torch.cat(parts).numpy()
        if progress and progress == self.progress and np.array_equal(sample, self.samples[-1]):
            return False
        self.labels.append(label)
        self.samples.append(sample)
        self.progress = progress
        return True

    def warn_of_other_runs(self) -> None:
        if len(self.samples) < 2:
            return
        samples = np.stack(self.samples).astype(np.float64)
        is_stray = _unrelated(samples[:, self.in_matrix]) | _far_away(samples)
        strays = [label for label, stray in zip(self.labels, is_stray, strict=True) if stray]
        if strays:
            named = ", ".join(strays[:5]) + (f" and {len(strays) - 5} more" if strays[5:] else "")
            warn(
                f"The weights of {named} lie far from those of the other checkpoints, so they "
                "seem to come from another run, or from before training settled. An average "
                "across runs predicts badly. Leave them out, or make one collector for each run "
                "and combine those with MultiSWAG."
            )


def _unrelated(samples: np.ndarray) -> np.ndarray:
    """The checkpoints that no chain of similar directions links to the rest."""
    from scipy.cluster.hierarchy import fclusterdata

    if not samples.any(axis=1).all():  # There is no direction to compare.
        return np.zeros(len(samples), dtype=bool)
    return _outside_main_group(fclusterdata(samples, 1 - LEAST_COSINE, "distance", "cosine"))


def _far_away(samples: np.ndarray) -> np.ndarray:
    """The checkpoints that are linked to the rest only across a wide gap."""
    from scipy.cluster.hierarchy import fcluster, linkage

    tree = linkage(samples, "single")
    links = tree[:, 2]  # In increasing order. The shorter half is taken to lie within runs.
    for shorter, longer in pairwise(links[(len(links) - 1) // 2 :]):
        if longer > GAP_RATIO * shorter > 0:
            return _outside_main_group(fcluster(tree, shorter, "distance"))
    return np.zeros(len(samples), dtype=bool)


def _outside_main_group(groups: np.ndarray) -> np.ndarray:
    """The main group is the largest, and of equals the one that was saved last."""
    sizes = np.bincount(groups)[groups]
    return groups != groups[sizes == sizes.max()][-1]
