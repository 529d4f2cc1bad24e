"""SWAG from the checkpoints of ordinary AdamW runs on Fashion-MNIST."""

import argparse
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.markdown import markdown
from examples.fashion_mnist import load_fashion_mnist
from pyro_swag import SWAG, predict
from pyro_swag.baselines import PointEstimate

EPOCHS, KEPT, TRAINING_ROWS, VALIDATION_ROWS, SEEDS = 30, 24, 12_000, 2_000, 3


def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def train(x, y, decays, folder):
    net = network()
    optimizer = torch.optim.AdamW(net.parameters(), 1e-3)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for epoch in range(EPOCHS):
        for rows in torch.randperm(len(x)).split(128):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x[rows]), y[rows]).backward()
            optimizer.step()
        if decays:
            cosine.step()
        if epoch >= EPOCHS - KEPT:
            torch.save(net.state_dict(), folder / f"epoch{epoch}.pt")
    return net


def losses_of_run(training, validation, test, decays, seed):
    torch.manual_seed(seed)
    with tempfile.TemporaryDirectory() as folder:
        last = PointEstimate(train(*training, decays, Path(folder)))
        swag = SWAG.from_checkpoints(network(), folder)
        explored = SWAG.from_checkpoints(network(), folder)
    loader = DataLoader(TensorDataset(*training), 128, shuffle=True)
    explored.explore(loader, nn.functional.cross_entropy, EPOCHS, progress=False)
    methods = {
        "Last checkpoint": last,
        "SWA": swag.variant("swa"),
        "Published SWAG": swag.variant("swag"),
        "`from_checkpoints`": swag,
        "With `explore`": explored,
    }
    for method in methods.values():
        method.tune(validation, progress=False)
    return {name: predict(method, test).nll for name, method in methods.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of IDX files; else they are downloaded")
    folder = parser.parse_args().data
    x, y = load_fashion_mnist(folder, train=True)
    training = x[:TRAINING_ROWS], y[:TRAINING_ROWS]
    validation = x[-VALIDATION_ROWS:], y[-VALIDATION_ROWS:]
    test = load_fashion_mnist(folder, train=False)
    rows = []
    for schedule, decays in (("Constant", False), ("Cosine decay", True)):
        runs = [losses_of_run(training, validation, test, decays, seed) for seed in range(SEEDS)]
        losses = {name: torch.tensor([run[name] for run in runs]) for name in runs[0]}
        cells = {name: f"{each.mean():.3f} ± {each.std():.3f}" for name, each in losses.items()}
        rows.append({"Learning rate": schedule, **cells})
    print(markdown(rows))


if __name__ == "__main__":
    main()
