"""The scenarios of test_distributed.py. Each rank saves what it saw."""

import sys
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from pyro_swag import SWAG, MultiSWAG, Predictor, SWAGError, fit_swag, predict
from pyro_swag.integrations.distributed import ShardedSWAG, gather_members, predict_across_ranks
from pyro_swag.integrations.schedule import CollectionSchedule
from pyro_swag.networks.draws import Tuning
from pyro_swag.networks.likelihoods import Gaussian


def seeded(seed):
    return torch.Generator().manual_seed(seed)


X, Y = torch.randn(48, 3, generator=seeded(0)), torch.randn(48, 1, generator=seeded(1))
BATCHES = list(zip(X.split(16), Y.split(16), strict=True))
NOISE = Gaussian(noise=0.5)
DRAWS = 20_000


def network(norm=nn.Identity):
    """Five rows split unevenly over two ranks, and the last layer's one row leaves one empty."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), norm(5), nn.Tanh(), nn.Linear(5, 1))


def sharded(net, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (2,))
    fully_shard(net[0], mesh=mesh)
    return fully_shard(net, mesh=mesh)


def train(net, swag, steps=range(6), rows=slice(None), seed=0):
    optimizer = torch.optim.SGD(net.parameters(), 0.2)
    for step in steps:
        chosen = torch.randperm(len(X), generator=seeded(100 * seed + step))[:8][rows]
        optimizer.zero_grad()
        nn.functional.mse_loss(net(X[chosen]), Y[chosen]).backward()
        optimizer.step()
        with torch.no_grad():
            net(X)  # As in validation, after which FSDP leaves some weights gathered.
        swag.collect()
    return swag


def trained(norm=nn.Identity, seed=0, **options):
    net = network(norm)
    return train(net, SWAG(net, rank=4, **options), seed=seed)


def summary(prediction):
    return {name: getattr(prediction, name) for name in ("mean", "variance", "log_density")}


def refusal(function, *args, **options):
    try:
        function(*args, **options)
    except SWAGError as error:
        return f"{type(error).__name__}: {error}"
    return "accepted"


def by_name(swag, flat):
    return {name: part.clone() for name, part in swag.weights.layout.unflatten(flat).items()}


def data_parallel(rank, folder):
    net = nn.parallel.DistributedDataParallel(network())
    swag = train(net, SWAG(net, rank=4), rows=slice(rank, None, 2))
    return {"state": dict(swag.state_dict())}


def explored(swag, batches, seed=0, **options):
    torch.manual_seed(seed)
    return swag.explore(batches, nn.functional.mse_loss, 30, restarts=2, progress=False, **options)


def restarts(rank, folder):
    """The ranks have different rows and seeds."""
    own = [(x[rank::2], y[rank::2]) for x, y in BATCHES]
    net = nn.parallel.DistributedDataParallel(network())
    swag = explored(train(net, SWAG(net, rank=4), rows=slice(rank, None, 2)), own, rank)
    normalised = explored(trained(nn.BatchNorm1d), own, rank, group=dist.group.WORLD)
    net = nn.parallel.DistributedDataParallel(network())
    torch.manual_seed(rank)
    fitted = fit_swag(net, own, nn.functional.mse_loss, 4, restarts=2, progress=False)
    return {
        "restarts": [each.point for each in swag.collection.restarts],
        "spread": summary(predict_across_ranks(swag, BATCHES, NOISE, 5, generator=seeded(0))),
        "gathered": [member.num_restarts for member in gather_members(swag).members],
        "normalised": [list(part) for part in zip(*normalised.collection.restarts, strict=True)],
        "fitted": fitted.sample(4, seeded(0)),
        "apart": refusal(predict_across_ranks, explored(trained(), BATCHES, rank), X, NOISE),
    }


def fully_sharded(rank, folder):
    net, rows = sharded(network()), slice(rank, None, 2)
    swag = train(net, ShardedSWAG(net, rank=4), range(5), rows)
    seen = {"kept": swag.moments.storage.shape}
    seen["too_few"] = refusal(ShardedSWAG(net).sample)
    predict(swag, X, NOISE, 2)  # It must leave no trace in the training that follows.
    train(net, swag, range(5, 6), rows)
    seen["alike"] = by_name(swag, swag.sample(DRAWS, seeded(0)))
    seen["unlike"] = by_name(swag, swag.sample(DRAWS, seeded(1 + rank)))
    seen["draws"] = [by_name(swag, draw.flat) for draw in swag.draws(3, seeded(5))]
    seen["predicted"] = predict(swag, X[rows], NOISE, 3, generator=seeded(5)).mean
    seen["uneven"] = refusal(predict, swag, BATCHES[rank:], NOISE, 2)
    seen["gradient"] = refusal(predict, swag, X, NOISE, 2, differentiable=True)
    seen["joint"] = refusal(swag.posterior)
    seen["explore"] = refusal(swag.explore, BATCHES, nn.functional.mse_loss)
    seen["callback"] = refusal(CollectionSchedule(0, None, None, {}).attach, net)
    seen["tuned_apart"] = refusal(swag.tune, [BATCHES[rank]], "gaussian")
    seen["noise"] = swag.variant("swa").tune(BATCHES, "gaussian").noise
    dcp.save({"swag": swag}, checkpoint_id=folder / "from_two")

    at_last = ShardedSWAG(net, rank=4)
    at_last.load_state_dict(swag.state_dict())
    seen["tuning"] = asdict(at_last.tune(BATCHES, "gaussian", 4))
    at_last.tuning = Tuning(0.0, 0.0, centre="last")
    seen["last"] = predict(at_last, X, NOISE).mean

    one_sided = ShardedSWAG(net, rank=4, params="3.bias")
    train(net, one_sided, range(3), rows)
    seen["one_sided"] = one_sided.sample(2).shape
    with torch.no_grad():
        net[0].weight.to_local().mul_(torch.nan if rank else 1.0)
    seen["diverged"] = refusal(swag.collect), swag.num_snapshots
    return seen


def resharded(rank, folder):
    net = sharded(network())
    swag = ShardedSWAG(net, rank=4)
    state = {"net": net.state_dict(), "swag": swag}
    dcp.load(state, checkpoint_id=folder / "from_one")
    net.load_state_dict(state["net"])
    train(net, swag, range(3, 6), slice(rank, None, 2))
    dcp.save({"swag": swag}, checkpoint_id=folder / "resumed")
    return {}


def sharded_batchnorm(rank, folder):
    net = sharded(network(nn.BatchNorm1d))
    swag = train(net, ShardedSWAG(net, rank=4))
    before = net[1].running_mean.clone()
    prediction = predict(swag.variant("swa"), BATCHES, NOISE, bn_data=BATCHES)
    return {**summary(prediction), "intact": net.training and before.equal(net[1].running_mean)}


def sharded_serving(rank, folder):
    net = sharded(network(nn.BatchNorm1d))
    swag = train(net, ShardedSWAG(net, rank=4))
    predictor = Predictor(swag, NOISE, 3, BATCHES, seeded(0))
    return {
        "served": summary(predictor(BATCHES)),
        "streamed": summary(predict(swag, BATCHES, NOISE, 3, BATCHES, seeded(0))),
        "refusals": [refusal(swag.networks, 2), refusal(predictor.to_module)],
    }


def replicated(rank, folder):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    net = sharded(network(), mesh)
    swag = train(net, ShardedSWAG(net, rank=4), rows=slice(rank, None, 2))
    return {"draws": swag.sample(3, seeded(rank))}


def spread_draws(rank, folder):
    swag = trained(nn.BatchNorm1d)
    synced = SWAG(network(nn.SyncBatchNorm))
    synced.load_state_dict(swag.state_dict())

    def spread(posterior):
        return summary(predict_across_ranks(posterior, BATCHES, NOISE, 5, BATCHES, seeded(0)))

    return {
        "swag": spread(swag),
        "synced": spread(synced),
        "swa": spread(swag.variant("swa")),
        "other_inputs": refusal(predict_across_ranks, swag, X[rank::2], NOISE),
        "other_posterior": refusal(predict_across_ranks, trained(seed=rank), X, NOISE),
        "one_bad_call": refusal(predict_across_ranks, swag, X, NOISE, num_samples=rank),
    }


def spread_members(rank, folder):
    seeds = [[0, 1], [2]][rank]
    own = [trained(nn.BatchNorm1d, seed, variant="empirical") for seed in seeds]
    prediction = predict_across_ranks(MultiSWAG(own), BATCHES, NOISE, 8, False, split="members")
    gathered = predict(gather_members(own), BATCHES, NOISE, 8, False)
    twins = predict_across_ranks(trained(), X, NOISE, 2, generator=seeded(0), split="members")
    return {"spread": summary(prediction), "gathered": summary(gathered), "twins": twins.epistemic}


SCENARIOS = (
    data_parallel,
    restarts,
    fully_sharded,
    resharded,
    sharded_batchnorm,
    sharded_serving,
    replicated,
    spread_draws,
    spread_members,
)

if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    own_rank, output = dist.get_rank(), Path(sys.argv[1])
    results = {scenario.__name__: scenario(own_rank, output) for scenario in SCENARIOS}
    torch.save(results, output / f"rank{own_rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
