"""What each experiment trains: its data, its network and its schedule."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn


def small_cnn(classes: int) -> nn.Sequential:
    """The network of `examples.bayesian_cnn`."""
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 5, 2, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, classes)),
    )


def mlp(classes: int) -> nn.Sequential:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, classes))


def small_vgg(classes: int) -> nn.Sequential:
    """Three convolutions with BatchNorm. The first has stride two, to suit one CPU core."""
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 4, 2, 1, bias=False), nn.BatchNorm2d(16), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 1, 1, bias=False), nn.BatchNorm2d(32), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, 1, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, classes)),
    )


def vgg16(classes: int) -> nn.Sequential:
    """VGG16's thirteen convolutions, with a 512-wide classifier for 32 × 32 images."""
    from torchvision.models.vgg import cfgs, make_layers

    features = make_layers(cfgs["D"])
    for layer in features:
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
            nn.init.zeros_(layer.bias)
    return nn.Sequential(
        *features,
        nn.Flatten(),
        *(nn.Dropout(), nn.Linear(512, 512), nn.ReLU()),
        *(nn.Dropout(), nn.Linear(512, 512), nn.ReLU()),
        nn.Linear(512, classes),
    )


def _resnet(classes: int) -> list[nn.Module]:
    import timm

    return [*timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=classes).children()]


def resnet_body() -> nn.Sequential:
    """An ImageNet ResNet-18 up to its last block, on images enlarged to 64 pixels."""
    *stages, last, _, _ = _resnet(1)
    return nn.Sequential(nn.Upsample(64, mode="bilinear"), *stages, last[0]).eval()


def resnet_top(classes: int) -> nn.Sequential:
    *_, last, pool, head = _resnet(classes)
    return nn.Sequential(last[1], pool, head)


@dataclass(frozen=True)
class Setting:
    """One experiment. A plain network trains for `epochs`, at a rate that falls from `lr` to zero.

    Attributes:
        network: Makes a `Sequential` that ends in a linear layer, from the number of classes.
        rows: How many training, validation and test images to use.
        weight_decay: By default, validation rows choose it.
        seen_classes: Train on only the first classes, and test on all.
        augment: Random flips and crops.
        frozen: Makes pretrained layers that come before `network`, and run once for each image.
            A network with these is pretrained too, and is trained by AdamW instead of SGD.
    """

    dataset: str
    network: Callable[[int], nn.Sequential]
    rows: tuple[int, int, int]
    epochs: int = 20
    lr: float = 0.05
    weight_decay: float | None = None
    batch_size: int = 64
    draws: int = 30
    seen_classes: int | None = None
    augment: bool = False
    frozen: Callable[[], nn.Module] | None = None


_POSTER = {"rows": (45_000, 5000, 10_000), "epochs": 300, "batch_size": 128, "augment": True}
_POSTER["weight_decay"] = 5e-4

SETTINGS = {
    "fashion": Setting("fashion-mnist", small_cnn, (6000, 1000, 4000), epochs=15),
    "fashion-unseen": Setting("fashion-mnist", mlp, (4000, 1000, 4000), seen_classes=5),
    "cifar10": Setting("cifar10", small_vgg, (4000, 500, 2000), epochs=15),
    "cifar100": Setting("cifar100", small_vgg, (4000, 500, 2000)),
    "cifar100-overfit": Setting("cifar100", small_vgg, (4000, 500, 2000), weight_decay=5e-4),
    "resnet": Setting(
        "cifar10", resnet_top, (1500, 300, 1000), 4, 0.003, 0.01, draws=10, frozen=resnet_body
    ),
    "poster-cifar10": Setting("cifar10", vgg16, **_POSTER),
    "poster-cifar100": Setting("cifar100", vgg16, **_POSTER),
    "poster-cifar5": Setting("cifar10", vgg16, seen_classes=5, **_POSTER),
}
