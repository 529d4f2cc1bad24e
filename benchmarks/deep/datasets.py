"""The image sets, their splits and their distortions."""

import gzip
import io
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.v2 import functional as transforms

from .settings import Setting

Rows = tuple[Tensor, Tensor]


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
    """One experiment's splits, as the network's inputs and their labels.

    `other_tests` are scored by their NLL alone.
    """

    train: Rows
    validation: Rows
    test: Rows
    other_tests: dict[str, Rows]
    classes: int


def load_data(
    setting: Setting, folder: Path, cache: Path, download: bool = False, device: str = "cpu"
) -> Data:
    """Validation rows come from the training set. Only the test rows hold unseen classes."""
    dataset = setting.dataset
    if dataset == "fashion-mnist":
        train, test = _fashion_mnist(folder, download)
    elif (archive := folder / f"{dataset}-jpeg.zip").exists():
        train, test = _cifar_jpeg(archive, cache)
    else:
        train, test = _cifar(dataset, folder, download)
    classes = setting.seen_classes or int(train.labels.max()) + 1
    train_rows, held_out, test_rows = setting.rows
    pool, test = train[train.labels < classes].shuffled(), test.shuffled()[:test_rows]
    train, validation = pool[held_out:][:train_rows], pool[:held_out]
    others = {}
    if not (setting.seen_classes or setting.frozen):
        others["shifted"] = shifted(test[: len(test) // 4])
        if dataset == "cifar10" and (folder / "cifar10.1_v6_data.npy").exists():
            arrays = (np.load(folder / f"cifar10.1_v6_{part}.npy") for part in ("data", "labels"))
            others["CIFAR-10.1"] = Images.from_arrays(*arrays)
    scale, centre = torch.std_mean(train.pixels[:5000].float(), (0, 2, 3), keepdim=True)
    frozen = (setting.frozen or nn.Identity)().to(device)

    @torch.no_grad()
    def prepared(images: Images) -> Rows:
        inputs = ((images.pixels - centre) / scale).to(device, memory_format=torch.channels_last)
        return torch.cat([frozen(part) for part in inputs.split(100)]), images.labels.to(device)

    others = {name: prepared(images) for name, images in others.items()}
    return Data(prepared(train), prepared(validation), prepared(test), others, classes)


def shifted(images: Images) -> Images:
    """A third each get noise of a tenth of the range, a blur of one pixel, and a turn of 20°."""
    noisy, blurred, turned = images.pixels.float().tensor_split(3)
    noise = torch.randn(noisy.shape, generator=torch.Generator().manual_seed(0))
    parts = [
        noisy + 25.5 * noise,
        transforms.gaussian_blur(blurred, 7, 1.0),
        transforms.rotate(turned, 20, transforms.InterpolationMode.BILINEAR),
    ]
    return Images(torch.cat(parts).round().clamp(0, 255).byte(), images.labels)


def augmented(images: Tensor, margin: int = 4) -> Tensor:
    """Each image shifted by up to `margin` pixels, and mirrored half the time."""
    count, _, height, width = images.shape
    mirrored = torch.rand(count, 1, 1, 1, device=images.device) < 0.5
    padded = nn.functional.pad(images.flip(3).where(mirrored, images), [margin] * 4)
    top, left = torch.randint(2 * margin + 1, (2, count))
    return padded.unfold(2, height, 1).unfold(3, width, 1)[torch.arange(count), :, top, left]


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
