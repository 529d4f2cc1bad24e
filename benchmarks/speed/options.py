"""What antithetic draws, a Predictor and half-precision deviations save, and cost in NLL."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import mean, stdev

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pyro_swag import SWAG, Predictor, predict

from .rows import Row
from .timing import fastest

Rows = tuple[Tensor, Tensor]


def _digits() -> tuple[Rows, Rows]:
    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    train, test = torch.randperm(len(labels)).split(1000)
    return (images[train].float() / 16, labels[train]), (images[test].float() / 16, labels[test])


def _train(rows: Rows, epochs: int) -> tuple[SWAG, SWAG]:
    """Collectors of one run, with deviations in float32 and in bfloat16."""
    net = nn.Sequential(
        *(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU()),
        *(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)),
    )
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
    make = partial(SWAG, net, likelihood="categorical")
    collectors = make(), make(deviation_dtype=torch.bfloat16)
    for epoch in range(epochs):
        for batch in torch.randperm(len(rows[0])).split(50):
            optimizer.zero_grad()
            cross_entropy(net(rows[0][batch]), rows[1][batch]).backward()
            optimizer.step()
        for swag in collectors if epoch >= epochs // 2 else ():
            swag.collect()
    return collectors


def measure(epochs: int = 40, seeds: int = 10, draws: int = 30) -> Iterator[Row]:
    train, test = _digits()
    full, half = _train(train, epochs)
    settings = {"num_samples": draws, "bn_data": train[0]}
    plain = partial(predict, full, test, **settings)
    mirrored = partial(plain, antithetic=True)
    halved = partial(predict, half, test, **settings)
    predictor = Predictor(full, **settings)

    def served(generator: torch.Generator) -> object:
        return Predictor(full, generator=generator, **settings)(test)

    def nlls(run: Callable) -> list[float]:
        return [run(generator=torch.Generator().manual_seed(seed)).nll for seed in range(seeds)]

    def spread(values: list[float]) -> str:
        return f"sd {stdev(values):.4f} over {seeds} seeds"

    usual = nlls(plain)
    for name, timed, scored in [
        ("Antithetic draws", mirrored, mirrored),
        ("A `Predictor`", partial(predictor, test), served),
        ("bfloat16 deviations", halved, halved),
    ]:
        work = f"{name}: {draws} draws with BatchNorm, digits"
        yield Row(work, *fastest(timed, plain, repeats=3), "plain `predict`")
        found, against = nlls(scored), f"plain `predict`, {spread(usual)}"
        yield Row(
            f"{name}: test NLL", mean(found), mean(usual), against, unit="nats", note=spread(found)
        )
    sizes = half.moments.storage.nbytes, full.moments.storage.nbytes
    yield Row("bfloat16 deviations: their memory", *sizes, "float32", unit="bytes")
    yield Row("Deviations on the CPU", note="not run: it differs only beside an accelerator")
