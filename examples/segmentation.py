"""Image segmentation with a map of uncertainty for each image.

    python -m examples.segmentation --data DIR      # scenes made of Fashion-MNIST items
    python -m examples.segmentation --scenes DIR    # your own DIR/images/* and DIR/masks/*.png

Without either, Fashion-MNIST is downloaded. Its test scenes also hold bags, which training never
shows. A mask has its image's name, and its pixels are class numbers, or 255 for unlabelled.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from examples.fashion_mnist import load_fashion_mnist
from examples.scoring import evaluate, save_figure
from pyro_swag import fit_swag, metrics

UNLABELLED = -100  # Skipped by cross_entropy and by predict alike.
CLASS_NAMES = ["background", "top", "trousers", "dress", "shoe"]
CLASS_OF_ITEM = torch.tensor([1, 2, 1, 3, 1, 4, 1, 4, UNLABELLED, 4])


def compose_scenes(items, classes, count, size):
    """Two items on a noisy ground, side by side or overlapping."""
    images = 0.15 * torch.rand(count, 1, size, size)
    masks = torch.zeros(count, size, size, dtype=torch.long)
    for image, mask in zip(images[:, 0], masks, strict=True):
        for left in (0, size - 28):
            row, top = int(torch.randint(len(items), ())), int(torch.randint(size - 27, ()))
            window, covered = np.s_[top : top + 28, left : left + 28], items[row] > 0.08
            image[window][covered] = items[row][covered]
            mask[window][covered] = classes[row]
    return TensorDataset(images, masks)


def fashion_scenes(folder, counts, size):
    """Training, validation and test scenes, which have no item in common."""
    items, labels = load_fashion_mnist(folder, train=True)
    seen = (CLASS_OF_ITEM[labels] != UNLABELLED).nonzero()[:, 0]
    pools = [(items[rows], labels[rows]) for rows in seen.tensor_split([len(seen) * 9 // 10])]
    pools.append(load_fashion_mnist(folder, train=False))
    return [
        compose_scenes(items, CLASS_OF_ITEM[labels], count, size)
        for (items, labels), count in zip(pools, counts, strict=True)
    ]


def folder_scenes(folder, size):
    """The user's images, split 70 : 15 : 15 at random."""
    images, masks = [], []
    for path in sorted((folder / "images").iterdir()):
        with Image.open(path) as image, Image.open(folder / "masks" / f"{path.stem}.png") as mask:
            if len(mask.getbands()) > 1:
                raise SystemExit(f"{mask.filename} is in colour. Masks must hold class numbers.")
            images.append(np.array(image.convert("RGB").resize((size, size))))
            masks.append(np.array(mask.resize((size, size), Image.Resampling.NEAREST), np.int64))
    if len(images) < 7:
        raise SystemExit(f"{folder}/images has too few images to split in three.")
    images, masks = (torch.tensor(np.stack(arrays)) for arrays in (images, masks))
    images, masks = images.movedim(-1, 1) / 255, masks.masked_fill(masks == 255, UNLABELLED)
    splits = torch.randperm(len(images)).tensor_split([len(images) * n // 100 for n in (70, 85)])
    return [TensorDataset(images[rows], masks[rows]) for rows in splits]


def block(inputs, outputs, stride=1, dilation=1):
    convolution = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class Segmenter(nn.Module):
    """A coarse path says what is where, and a fine one draws the outlines."""

    def __init__(self, channels, classes):
        super().__init__()
        self.coarse = nn.Sequential(
            block(channels, 16, stride=2),
            block(16, 24, stride=2),
            block(24, 48, stride=2),
            block(48, 48),
            nn.Conv2d(48, classes, 1),
        )
        self.fine = nn.Sequential(
            nn.Conv2d(channels, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, classes, 1)
        )

    def forward(self, images):
        images = 4 * images - 1
        coarse = nn.functional.interpolate(self.coarse(images), images.shape[2:], mode="bilinear")
        return coarse + self.fine(images)


def report_detection(predictions):
    """How well entropy singles out wrong pixels, and unlabelled objects among all objects."""
    for name, prediction in predictions.items():
        wrong = (prediction.mean.argmax(1) != prediction.targets) & prediction.scored
        groups = {
            "wrong pixels": (prediction.scored & ~wrong, wrong),
            "unlabelled objects": (prediction.targets > 0, ~prediction.scored),
        }
        scores = [
            f"{what} {metrics.auroc(prediction.entropy[usual], prediction.entropy[odd]):.3f}"
            for what, (usual, odd) in groups.items()
            if usual.any() and odd.any()
        ]
        print(f"{name:22} AUROC of entropy: {', '.join(scores)}")


def plot_maps(images, prediction, names):
    """The first three test scenes that are wholly labelled, and the first two that are not."""
    is_whole = prediction.scored.flatten(1).all(1)
    shown = torch.cat([is_whole.nonzero()[:3, 0], (~is_whole).nonzero()[:2, 0]])
    colours = plt.get_cmap("viridis", len(names)).with_extremes(under="lightgrey")
    by_class = {"cmap": colours, "vmin": -0.5, "vmax": len(names) - 0.5, "interpolation": "nearest"}
    rows = {
        "Image": (images.movedim(1, -1), {"cmap": "gray", "vmin": 0, "vmax": 1}),
        "Truth": (prediction.targets, by_class),
        "SWAG": (prediction.mean.argmax(1), by_class),
        "Entropy": (prediction.entropy, None),
        "Mutual\ninformation": (prediction.mutual_information, None),
    }
    figure, axes = plt.subplots(
        len(rows), len(shown), figsize=(7.6, 6.4), squeeze=False, layout="constrained"
    )
    for panels, (title, (maps, style)) in zip(axes, rows.items(), strict=True):
        style = style or {"cmap": "magma", "vmin": 0, "vmax": float(maps[shown].max())}
        for panel, values in zip(panels, maps[shown], strict=True):
            drawn = panel.imshow(values, **style)
            panel.set(xticks=[], yticks=[])
        panels[0].set_ylabel(title)
        if title == "Truth":
            bar = figure.colorbar(drawn, ax=axes[1:3], extend="min", label="Grey: unlabelled")
            bar.set_ticks(range(len(names)), labels=names)
        elif title not in ("Image", "SWAG"):
            figure.colorbar(drawn, ax=panels, aspect=9, label="nats")
    return figure


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a folder of Fashion-MNIST's IDX files")
    parser.add_argument("--scenes", type=Path, help="a folder with images/ and masks/")
    parser.add_argument("--size", type=int, default=48, help="image side, in pixels")
    parser.add_argument("--train", type=int, default=600, help="composed scenes")
    parser.add_argument("--test", type=int, default=100, help="composed scenes; half to validate")
    parser.add_argument("--epochs", type=int, default=16, help="the second half is collected")
    parser.add_argument("--lr", type=float, default=0.1, help="the rate while collecting")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--figure", type=Path, default=Path("output/segmentation.png"))
    args = parser.parse_args(argv)
    if args.size < 28 and not args.scenes:
        parser.error("--size must be at least 28, the size of an item")
    return args


def main(argv=None):
    args = parse(argv)
    torch.manual_seed(0)
    if args.scenes:
        train, validation, test = splits = folder_scenes(args.scenes, args.size)
        names = [str(n) for n in range(1 + max(int(split.tensors[1].max()) for split in splits))]
    else:
        counts = args.train, args.test // 2, args.test
        (train, validation, test), names = fashion_scenes(args.data, counts, args.size), CLASS_NAMES

    net = Segmenter(train.tensors[0].shape[1], len(names)).to(memory_format=torch.channels_last)
    loader = DataLoader(train, batch_size=16, shuffle=True)
    swag = fit_swag(
        net,
        loader,
        nn.functional.cross_entropy,
        epochs=args.epochs - args.epochs // 2,
        lr=args.lr,
        optimizer=lambda weights: torch.optim.SGD(weights, 2 * args.lr, momentum=0.9),
        anneal_epochs=args.epochs // 2,
        every=max(1, len(loader) // 3),
    )

    # Outputs of shape (images, classes, height, width) give a distribution for each pixel.
    bn_data = DataLoader(TensorDataset(*train[:100]), batch_size=50)
    batches = [DataLoader(part, batch_size=50) for part in (validation, test)]
    predictions = evaluate(swag, *batches, args.draws, bn_data)
    report_detection(predictions)
    save_figure(plot_maps(test.tensors[0], predictions["SWAG"], names), args.figure)
    return predictions


if __name__ == "__main__":
    main()
