"""What the long network benchmarks share: a quick loader, and results that are kept on disk."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset


class _Rows(Dataset):
    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x, self.y = x, y

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows):
        return self.x[rows], self.y[rows]

    __getitems__ = __getitem__


def shuffled_batches(x: Tensor, y: Tensor, size: int, transform=lambda x: x) -> DataLoader:
    """Indexes each batch at once. Row by row, that costs as much as a small network's step."""
    return DataLoader(
        _Rows(x, y), size, shuffle=True, collate_fn=lambda rows: (transform(rows[0]), rows[1])
    )


def cached(path: Path, compute: Callable[[], Any]) -> Any:
    """The result of `compute`, which is called only if `path` does not hold it yet."""
    if not path.exists():
        result = compute()
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(result, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)
    return torch.load(path)
