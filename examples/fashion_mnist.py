"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), for the examples that use it."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torchvision.datasets import FashionMNIST


def load_fashion_mnist(folder: Path | None, train: bool) -> tuple[Tensor, Tensor]:
    """Images in [0, 1], as (rows, 28, 28), and labels: from IDX files, or else by download."""
    if folder is None:
        split = FashionMNIST("data", train=train, download=True)
        return split.data / 255, split.targets
    prefix = "train" if train else "t10k"
    images = _read(folder / f"{prefix}-images-idx3-ubyte.gz", header=16)
    labels = _read(folder / f"{prefix}-labels-idx1-ubyte.gz", header=8)
    return images.reshape(-1, 28, 28) / 255, labels.long()


def _read(path: Path, header: int) -> Tensor:
    if not path.is_file():
        raise SystemExit(f"{path} is missing. Without --data, Fashion-MNIST is downloaded.")
    return torch.tensor(np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header))
