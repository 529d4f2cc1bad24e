"""Loaders for the image sets, which are held in memory as bytes."""

import gzip
import io
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor


@dataclass(frozen=True)
class Images:
    """Pixels as uint8 (rows, channels, height, width), and their labels."""

    pixels: Tensor
    labels: Tensor

    @classmethod
    def from_arrays(cls, channels_last: np.ndarray, labels) -> "Images":
        pixels = torch.tensor(channels_last).permute(0, 3, 1, 2)
        return cls(pixels, torch.tensor(np.asarray(labels)).long())

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows) -> "Images":
        return Images(self.pixels[rows], self.labels[rows])

    def shuffled(self) -> "Images":
        """In one fixed random order, so that any leading rows are a fair sample."""
        return self[torch.randperm(len(self), generator=torch.Generator().manual_seed(0))]


@dataclass(frozen=True)
class Data:
    """One experiment's splits. `tests` maps a name to each test set, the main one first."""

    train: Images
    validation: Images
    tests: dict[str, Images]
    classes: int

    @property
    def test(self) -> Images:
        return next(iter(self.tests.values()))

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        return torch.std_mean(self.train.pixels[:5000].float(), (0, 2, 3), keepdim=True)

    def standardised(self, pixels: Tensor) -> Tensor:
        scale, centre = (moment.to(pixels.device) for moment in self._moments)
        return (pixels - centre).div_(scale).contiguous(memory_format=torch.channels_last)

    def batches(self, images: Images, size: int = 250) -> list[tuple[Tensor, Tensor]]:
        pairs = zip(images.pixels.split(size), images.labels.split(size), strict=True)
        return [(self.standardised(pixels), labels) for pixels, labels in pairs]


def load_data(
    dataset: str, folder: Path, cache: Path, seen_classes: int | None = None, download: bool = False
) -> Data:
    """Hold out a tenth of the training set. With `seen_classes`, only the tests keep the rest."""
    if dataset == "fashion-mnist":
        train, test = _fashion_mnist(folder, download)
    elif (archive := folder / f"{dataset}-jpeg.zip").exists():
        train, test = _cifar_jpeg(archive, cache)
    else:
        train, test = _cifar(dataset, folder, download)
    tests = {dataset: test.shuffled()}
    if dataset == "cifar10" and (folder / "cifar10.1_v6_data.npy").exists():
        arrays = (np.load(folder / f"cifar10.1_v6_{part}.npy") for part in ("data", "labels"))
        tests["cifar10.1"] = Images.from_arrays(*arrays)
    classes = seen_classes or int(train.labels.max()) + 1
    train = train[train.labels < classes].shuffled()
    held_out = len(train) // 10
    return Data(train[held_out:], train[:held_out], tests, classes)


def _fashion_mnist(folder: Path, download: bool) -> Iterator[Images]:
    if download:
        from torchvision.datasets import FashionMNIST

        FashionMNIST(folder, download=True)
    if (folder / "FashionMNIST" / "raw").is_dir():
        folder = folder / "FashionMNIST" / "raw"
    for split in ("train", "t10k"):
        pixels = _read_idx(folder / f"{split}-images-idx3-ubyte.gz")
        labels = _read_idx(folder / f"{split}-labels-idx1-ubyte.gz")
        yield Images.from_arrays(pixels[..., None], labels)


def _read_idx(path: Path) -> np.ndarray:
    if not path.exists():
        raise SystemExit(f"{path} is missing. Point --data at the IDX files, or pass --download.")
    content = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def _cifar(dataset: str, folder: Path, download: bool) -> Iterator[Images]:
    from torchvision.datasets import CIFAR10, CIFAR100

    loader = {"cifar10": CIFAR10, "cifar100": CIFAR100}[dataset]
    if not (download or (folder / loader.base_folder).is_dir()):
        raise SystemExit(
            f"{folder / loader.base_folder} is missing. Set --data, or pass --download."
        )
    for train in (True, False):
        split = loader(folder, train=train, download=download)
        yield Images.from_arrays(split.data, split.targets)


def _cifar_jpeg(archive: Path, cache: Path) -> Iterator[Images]:
    """An archive of {train,test}/<class>/*.jpg, decoded once."""
    for split in ("train", "test"):
        decoded = cache / f"{archive.stem}-{archive.stat().st_size}-{split}.pt"
        if not decoded.exists():
            cache.mkdir(parents=True, exist_ok=True)
            images = _decode(archive, split)
            torch.save((images.pixels, images.labels), decoded)
        yield Images(*torch.load(decoded))


def _decode(archive: Path, split: str) -> Images:
    with zipfile.ZipFile(archive) as files:
        names = sorted(
            name
            for name in files.namelist()
            if name.endswith(".jpg") and name.split("/")[-3:-2] == [split]
        )
        pixels = [np.asarray(Image.open(io.BytesIO(files.read(n))).convert("RGB")) for n in names]
    _, labels = np.unique([name.split("/")[-2] for name in names], return_inverse=True)
    return Images.from_arrays(np.stack(pixels), labels)
