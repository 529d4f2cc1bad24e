"""A variational autoencoder for digits, whose decoder has error bars.

The decoder's weights are global latents, and `AutoSWAG` is their guide. Each image also has a
local code, which an encoder network guesses. Stock SVI trains both on minibatches.
"""

import argparse

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO
from sklearn.datasets import load_digits
from torch import nn

from pyro_swag import AutoSWAG

PIXELS, CODES, BATCH = 64, 4, 200


def model(images, num_rows):
    loadings = pyro.sample("loadings", dist.Normal(torch.zeros(CODES, PIXELS), 1.0).to_event(2))
    offsets = pyro.sample("offsets", dist.Normal(torch.zeros(PIXELS), 3.0).to_event(1))
    with pyro.plate("images", num_rows, subsample=images):
        code = pyro.sample("code", dist.Normal(torch.zeros(CODES), 1.0).to_event(1))
        inked = dist.Bernoulli(logits=code @ loadings + offsets)
        pyro.sample("pixels", inked.to_event(1), obs=images)


@torch.no_grad()
def held_out_elbo(guide, images):
    """The mean over the images of their own terms of the ELBO, at one draw of the decoder."""
    guided = poutine.trace(guide).get_trace(images, len(images))
    scored = poutine.trace(poutine.replay(model, guided)).get_trace(images, len(images))
    joint = scored.log_prob_sum(lambda name, _: name in ("code", "pixels"))
    return (joint - guided.log_prob_sum(lambda name, _: name == "code")).item() / len(images)


def run(epochs=300):
    """The held-out ELBO of an image, and the log density of one under independent pixels."""
    pyro.set_rng_seed(0)
    images = torch.as_tensor(load_digits().data > 7).float()
    train, test = images[torch.randperm(len(images))].tensor_split([1400])
    encoder = nn.Sequential(nn.Linear(PIXELS, 32), nn.Tanh(), nn.Linear(32, 2 * CODES))
    decoder_guide = AutoSWAG(poutine.block(model, expose=["loadings", "offsets"]))

    def guide(images, num_rows):
        decoder_guide(images, num_rows)
        loc, log_scale = pyro.module("encoder", encoder)(images).chunk(2, -1)
        with pyro.plate("images", num_rows, subsample=images):
            pyro.sample("code", dist.Normal(loc, log_scale.exp()).to_event(1))

    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.02}), Trace_ELBO())
    for _ in range(epochs):
        for rows in torch.randperm(len(train)).split(BATCH):
            svi.step(train[rows], len(train))

    print(decoder_guide.report)
    print("\nThe offsets of a corner pixel, which is never inked, and of two near the middle")
    print(decoder_guide.summary("offsets").iloc[[0, 27, 36]].round(2).to_string())

    elbo = held_out_elbo(guide, test)
    independent = dist.Bernoulli((train.sum(0) + 1) / (len(train) + 2)).log_prob(test).sum(1).mean()
    print(f"\nHeld-out nats an image: at least {elbo:.1f}; independent pixels, {independent:.1f}")
    return elbo, independent.item()


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    run()
