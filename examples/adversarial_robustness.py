"""Accuracy and entropy under FGSM and PGD, with gradients taken through the model average.

    python -m examples.adversarial_robustness --data DIR

DIR holds Fashion-MNIST's IDX files. Without it, they are downloaded. The attacker knows the very
draws that will classify the image, so randomness cannot pass for robustness.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from examples.fashion_mnist import load_fashion_mnist
from examples.scoring import save_figure, tuned_estimators
from pyro_swag import Predictor, fit_swag, metrics


def attack(predictor, images, labels, radius, steps):
    """Signed gradient steps within `radius` of each pixel. One step is FGSM, and more are PGD."""
    lowest, highest = (images - radius).clamp_min(0), (images + radius).clamp_max(1)
    attacked = images if steps == 1 else lowest + (highest - lowest) * torch.rand_like(images)
    for _ in range(steps):
        attacked = attacked.detach().requires_grad_()
        log_density = predictor(attacked, targets=labels, differentiable=True).log_density
        (gradient,) = torch.autograd.grad(log_density.sum(), attacked)
        # Together the steps can cross the whole box, wherever they start.
        attacked = (attacked - 2.5 * radius / steps * gradient.sign()).clamp(lowest, highest)
    return attacked.detach()


def measure(predictor, images, labels, radii, steps):
    """Accuracy and mean entropy at each radius."""
    curves = {"accuracy": [], "entropy": []}
    for radius in radii:
        attacked = attack(predictor, images, labels, radius, steps) if radius else images
        prediction = predictor(attacked)
        curves["accuracy"].append(metrics.accuracy(prediction.mean, labels))
        curves["entropy"].append(prediction.entropy.mean().item())
    return curves


def plot_curves(levels, results):
    figure, axes = plt.subplots(1, 2, figsize=(8.6, 3.6), layout="constrained")
    labels = {"accuracy": "Accuracy", "entropy": "Mean predictive entropy (nats)"}
    for ax, (score, label) in zip(axes, labels.items(), strict=True):
        for number, ((name, method), curves) in enumerate(results.items()):
            style = "o--" if method == "FGSM" else "o-"
            colour = f"C{1 + number // 2}"
            ax.plot(levels, curves[score], style, color=colour, ms=3, label=f"{name}, {method}")
        ax.set(xlabel="Largest change to a pixel, in grey levels of 255", ylabel=label, ylim=0)
    axes[0].legend(fontsize="small", frameon=False)
    return figure


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a folder of Fashion-MNIST's IDX files")
    parser.add_argument("--train", type=int, default=10_000, help="images; a tenth is held out")
    parser.add_argument("--test", type=int, default=500, help="images")
    parser.add_argument("--epochs", type=int, default=20, help="the second half is collected")
    parser.add_argument("--lr", type=float, default=0.03, help="the rate while collecting")
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--levels", type=float, nargs="+", default=[0, 4, 8, 16, 32])
    parser.add_argument("--steps", type=int, default=10, help="of PGD")
    parser.add_argument("--figure", type=Path, default=Path("output/adversarial_robustness.png"))
    return parser.parse_args(argv)


def main(argv=None):
    args = parse(argv)
    torch.manual_seed(0)
    images, labels = (part[: args.train] for part in load_fashion_mnist(args.data, train=True))
    test = [part[: args.test] for part in load_fashion_mnist(args.data, train=False)]
    held_out = len(images) // 10
    train = TensorDataset(images[held_out:], labels[held_out:])

    net = nn.Sequential(
        nn.Flatten(),
        nn.Linear(784, 128),
        nn.ReLU(),
        nn.Linear(128, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )
    swag = fit_swag(
        net,
        DataLoader(train, batch_size=100, shuffle=True),
        nn.functional.cross_entropy,
        epochs=args.epochs - args.epochs // 2,
        lr=args.lr,
        optimizer=lambda weights: torch.optim.SGD(weights, 2 * args.lr, momentum=0.9),
        anneal_epochs=args.epochs // 2,
    )

    validation, results = (images[:held_out], labels[:held_out]), {}
    radii = [level / 255 for level in args.levels]
    print(f"{'accuracy / entropy at':21}", *(f"{level:12g}" for level in args.levels))
    estimators = tuned_estimators(swag, validation, args.draws)
    for name, (posterior, draws) in estimators.items():
        predictor = Predictor(posterior, num_samples=draws)  # The same draws for every call.
        for method, steps in {"FGSM": 1, "PGD": args.steps}.items():
            curves = results[name, method] = measure(predictor, *test, radii, steps)
            cells = zip(curves["accuracy"], curves["entropy"], strict=True)
            print(f"{name:16} {method:4}", *(f"{a:5.3f} / {e:4.2f}" for a, e in cells))
    save_figure(plot_curves(args.levels, results), args.figure)
    return results


if __name__ == "__main__":
    main()
