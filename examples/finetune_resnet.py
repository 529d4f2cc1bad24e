"""Fine-tune an ImageNet ResNet-18 with SWAG on an ImageFolder.

    python -m examples.finetune_resnet --data DIR

DIR holds train/CLASS/*.jpg and test/CLASS/*.jpg. Without it, CIFAR-10 is downloaded. Needs the
"examples" extra. The defaults suit a CPU: few, small images, and only the last stage is trained.
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import datasets, transforms

from examples.scoring import evaluate, plot_calibration, save_figure
from pyro_swag import fit_swag
from pyro_swag.core.errors import import_extra

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def load_images(folder, size):
    prepare = transforms.Compose(
        [
            transforms.Resize(size),
            transforms.CenterCrop(size),
            transforms.ToTensor(),
            transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD),
        ]
    )
    if folder is None:
        return [datasets.CIFAR10("data", train, prepare, download=True) for train in (True, False)]
    train, test = (datasets.ImageFolder(folder / split, prepare) for split in ("train", "test"))
    if train.classes != test.classes:
        raise SystemExit(f"{folder}/train and {folder}/test must have the same class folders.")
    return train, test


def split_network(resnet, first_trained):
    """The frozen stages and the trained ones. Draws then cost nothing for the frozen stages."""
    names, stages = zip(*resnet.named_children(), strict=True)
    cut = names.index(first_trained)
    return nn.Sequential(*stages[:cut]).eval(), nn.Sequential(*stages[cut:])


@torch.no_grad()
def features(frozen, images, rows):
    batches = [
        (frozen(pixels.contiguous(memory_format=torch.channels_last)), labels)
        for pixels, labels in DataLoader(Subset(images, rows.tolist()), batch_size=50)
    ]
    return TensorDataset(*map(torch.cat, zip(*batches, strict=True)))


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a folder with train/ and test/")
    parser.add_argument("--model", default="resnet18.a1_in1k", help="any of timm's ResNets")
    stages = ["conv1", "layer1", "layer2", "layer3", "layer4", "fc"]
    parser.add_argument("--first-trained", default="layer4", choices=stages)
    parser.add_argument("--size", type=int, default=64, help="image side, in pixels")
    parser.add_argument("--train", type=int, default=750, help="images; a fifth is held out")
    parser.add_argument("--test", type=int, default=1000, help="images")
    parser.add_argument("--epochs", type=int, default=8, help="the second half is collected")
    parser.add_argument("--lr", type=float, default=0.001, help="AdamW's rate while collecting")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--figure", type=Path, default=Path("output/finetune_resnet.png"))
    return parser.parse_args(argv)


def main(argv=None):
    args = parse(argv)
    timm = import_extra("timm", "examples")
    torch.manual_seed(0)
    train_images, test_images = load_images(args.data, args.size)
    resnet = timm.create_model(args.model, pretrained=True, num_classes=len(train_images.classes))
    frozen, net = split_network(resnet.to(memory_format=torch.channels_last), args.first_trained)

    rows = torch.randperm(len(train_images))[: args.train]
    validation = features(frozen, train_images, rows[: len(rows) // 5])
    train = features(frozen, train_images, rows[len(rows) // 5 :])
    test = features(frozen, test_images, torch.randperm(len(test_images))[: args.test])

    loader = DataLoader(train, batch_size=min(50, len(train)), shuffle=True, drop_last=True)
    swag = fit_swag(
        net,
        loader,
        nn.functional.cross_entropy,
        epochs=args.epochs - args.epochs // 2,
        lr=args.lr,
        optimizer=lambda weights: torch.optim.AdamW(weights, 2.5 * args.lr),
        anneal_epochs=args.epochs // 2,
        every=max(1, len(loader) // 3),
        rank=10,
    )

    validation, test = (DataLoader(part, batch_size=100) for part in (validation, test))
    predictions = evaluate(swag, validation, test, args.draws)
    save_figure(plot_calibration(predictions), args.figure)
    return predictions


if __name__ == "__main__":
    main()
