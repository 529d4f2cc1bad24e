"""The networks. Each is a `Sequential` that ends in a linear layer."""

import torch
from torch import nn


def mlp(classes: int) -> nn.Sequential:
    """784-256-256, with the dropout that MC dropout needs."""
    return nn.Sequential(
        nn.Flatten(),
        *(nn.Linear(784, 256), nn.ReLU(), nn.Dropout(0.1)),
        *(nn.Linear(256, 256), nn.ReLU(), nn.Dropout(0.1)),
        nn.Linear(256, classes),
    )


def small_mlp(classes: int) -> nn.Sequential:
    """784-64, for runs that take seconds."""
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, classes))


def small_vgg(classes: int) -> nn.Sequential:
    """Three convolutions with BatchNorm. The first has stride two, to suit one CPU core."""
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 4, 2, 1, bias=False), nn.BatchNorm2d(16), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 1, 1, bias=False), nn.BatchNorm2d(32), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, 1, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(1024, 128), nn.ReLU()),
        nn.Linear(128, classes),
    )


def wider_vgg(classes: int) -> nn.Sequential:
    """The same plan with more channels and hidden units, for a hundred classes."""
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 4, 2, 1, bias=False), nn.BatchNorm2d(16), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 48, 3, 1, 1, bias=False), nn.BatchNorm2d(48), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(48, 96, 3, 1, 1, bias=False), nn.BatchNorm2d(96), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(384, 512), nn.ReLU()),
        nn.Linear(512, classes),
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


def build(architecture: str, classes: int, device: str = "cpu") -> nn.Sequential:
    makers = {make.__name__: make for make in (mlp, small_mlp, small_vgg, wider_vgg, vgg16)}
    network = makers[architecture](classes)
    return network.to(device, memory_format=torch.channels_last)
