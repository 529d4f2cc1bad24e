"""What each experiment trains, and how."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Recipe:
    """One seed's training: a SWAG run for each rate, and an SGD run of as many epochs.

    Attributes:
        swa_start: Snapshots are taken after this many epochs.
        fork: The runs share this many epochs, at the rate `lr`.
        swa_lrs: The collection rates, among which validation rows choose.
        swa_decay: The epochs between which a SWAG run's rate moves linearly to its own.
        decay: The epochs between which the SGD run's rate falls linearly to a hundredth.
        augment: Random flips and crops.
        seen_classes: Train on only the first classes.
    """

    dataset: str
    architecture: str
    epochs: int
    swa_start: int
    fork: int
    decay: tuple[int, int]
    lr: float
    swa_lrs: tuple[float, ...]
    swa_decay: tuple[int, int]
    weight_decay: float
    snapshots_per_epoch: int
    rank: int = 20
    batch_size: int = 128
    augment: bool = False
    seen_classes: int | None = None


_SMALL = Recipe(
    dataset="cifar10",
    architecture="small_vgg",
    epochs=12,
    swa_start=7,
    fork=9,
    decay=(9, 12),
    lr=0.05,
    swa_lrs=(0.05,),
    swa_decay=(0, 1),
    weight_decay=5e-4,
    snapshots_per_epoch=8,
    rank=40,
)
_POSTER = Recipe(
    dataset="cifar10",
    architecture="vgg16",
    epochs=300,
    swa_start=160,
    fork=80,
    decay=(150, 270),
    lr=0.05,
    swa_lrs=(0.01,),
    swa_decay=(80, 144),
    weight_decay=5e-4,
    snapshots_per_epoch=1,
    augment=True,
)

RECIPES = {
    "fashion": Recipe(
        dataset="fashion-mnist",
        architecture="mlp",
        epochs=30,
        swa_start=10,
        fork=24,
        decay=(24, 30),
        lr=0.05,
        swa_lrs=(0.05,),
        swa_decay=(0, 1),
        weight_decay=1e-4,
        snapshots_per_epoch=3,
        rank=60,
    ),
    "cifar10": _SMALL,
    "cifar5": replace(
        _SMALL,
        epochs=16,
        swa_start=6,
        fork=12,
        decay=(12, 16),
        snapshots_per_epoch=6,
        rank=60,
        seen_classes=5,
    ),
    "cifar100": Recipe(
        dataset="cifar100",
        architecture="wider_vgg",
        epochs=28,
        swa_start=19,
        fork=18,
        decay=(18, 28),
        lr=0.05,
        swa_lrs=(0.01, 0.03, 0.09),
        swa_decay=(18, 19),
        weight_decay=5e-4,
        snapshots_per_epoch=4,
        rank=36,
        augment=True,
    ),
    "poster-cifar10": _POSTER,
    "poster-cifar5": replace(_POSTER, seen_classes=5),
    "poster-cifar100": replace(_POSTER, dataset="cifar100"),
}


@dataclass(frozen=True)
class Budget:
    """What evaluation may spend. Every method gets the same.

    Attributes:
        tuning_draws: Draws for each candidate that `tune` tries.
        curvature_rows: Training rows for Laplace's curvature, which is scaled up to the full set.
        stochastic_curvature: Whether all-layer Laplace draws a label for each row, instead of
            making a backward pass for each class.
        shift_rows: Test rows at each level of each corruption.
    """

    draws: int = 30
    tuning_draws: int = 30
    validation_rows: int = 5000
    batchnorm_rows: int = 50_000
    curvature_rows: int = 50_000
    shift_rows: int = 10_000
    stochastic_curvature: bool = False


_SMALL_BUDGET = Budget(30, 12, 3000, 1000, 10_000, 2000)

BUDGETS = {
    "fashion": Budget(30, 12, 6000, 1000, 10_000, 2000),
    "cifar10": _SMALL_BUDGET,
    "cifar5": _SMALL_BUDGET,
    "cifar100": replace(_SMALL_BUDGET, draws=20, curvature_rows=20_000, stochastic_curvature=True),
    **{name: Budget() for name in RECIPES if name.startswith("poster")},
}
