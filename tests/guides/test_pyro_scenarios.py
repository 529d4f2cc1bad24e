"""One list of ways to train a Pyro guide, run on ours and on Pyro's own low-rank guide."""

import copy
import os
import sys
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoGuideList, AutoLowRankMultivariateNormal, AutoNormal
from torch.nn.parallel import DistributedDataParallel

from pyro_swag import AutoSWAG
from tests.integrations.launch import run_on_two_ranks

pytestmark = pytest.mark.filterwarnings(
    "ignore:The SVI loop has not yet",
    "ignore:This guide is not fitted",
    "ignore:Failed to verify mean field",
    "ignore:TraceEnum_ELBO found no sample sites",
    "ignore::torch.jit.TracerWarning",
    "ignore:.*torch.jit.trace",
)
#: In every scenario, the posterior of `a` is N(MEAN, SD²).
MEAN, SD = 3 / 2.49, (1 - 1 / 2.49) ** 0.5
STEPS = 120
PARTICLES = {"num_particles": 32, "max_plate_nesting": 0, "vectorize_particles": True}
SCENARIOS = []


def model():
    a, b = pyro.sample("a", dist.Normal(0.0, 1.0)), pyro.sample("b", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(a + b, 0.7), obs=torch.tensor(3.0))


def scenario(peer=AutoLowRankMultivariateNormal):
    """Where Pyro's low-rank guide itself fails, the peer is `AutoNormal`."""

    def register(function):
        for make in (peer, AutoSWAG):
            SCENARIOS.append(
                pytest.param(function, make, id=f"{function.__name__}-{make.__name__}")
            )

    return register


def annealed():
    return pyro.optim.ClippedAdam({"lr": 0.2, "lrd": 0.98, "betas": (0.9, 0.9)})


def train(guide, loss=None, steps=STEPS, model=model, optim=None):
    svi = SVI(model, guide, optim or annealed(), loss or Trace_ELBO(**PARTICLES))
    for _ in range(steps):
        svi.step()
    return model, guide


def train_module(loss, *args, steps=STEPS, scale=1.0):
    optimiser = torch.optim.Adam(loss.parameters(), lr=0.2, betas=(0.9, 0.9))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.98)
    for _ in range(steps):
        optimiser.zero_grad()
        (scale * loss(*args)).backward()
        optimiser.step()
        schedule.step()


def marginal():
    """The same posterior of `a`, with no correlation that a mean-field peer would miss."""
    a = pyro.sample("a", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(a, 1.49**0.5), obs=torch.tensor(3.0))


def check(model, guide, *args):
    draws = Predictive(model, guide=guide, num_samples=4000, parallel=True)(*args)["a"]
    assert draws.mean().item() == pytest.approx(MEAN, abs=0.2 * SD)
    assert draws.std().item() == pytest.approx(SD, rel=0.15)


def _with_loss(name, **options):
    def function(make):
        return train(make(model), getattr(infer, name)(**options, **PARTICLES))

    function.__name__ = name
    scenario()(function)


for _name in ("Trace", "TraceGraph", "TraceMeanField", "TraceEnum", "JitTrace"):
    _with_loss(f"{_name}_ELBO")
_with_loss("RenyiELBO", alpha=0.5)
_with_loss("ReweightedWakeSleep")


@scenario()
def maximum_mean_discrepancy(make):
    from pyro.contrib.gp.kernels import RBF

    def prior():  # This loss pulls the guide to the prior.
        pyro.sample("a", dist.Normal(MEAN, SD))

    return train(make(prior), infer.Trace_MMD(RBF(1), **PARTICLES), model=prior)


@scenario(AutoNormal)
def renyi_with_every_site_in_a_plate(make):
    def rows():
        with pyro.plate("rows", 6):
            marginal()

    loss = infer.RenyiELBO(0.5, **{**PARTICLES, "max_plate_nesting": 1})
    return train(make(rows), loss, model=rows)


@scenario()
def sequential_enumeration(make):
    def with_coin():
        marginal()
        pyro.sample("coin", dist.Bernoulli(0.3))

    part = make(poutine.block(with_coin, hide=["coin"]))

    def guide():
        part()
        pyro.sample("coin", dist.Bernoulli(0.3), infer={"enumerate": "sequential"})

    train(guide, infer.TraceEnum_ELBO(**PARTICLES), model=with_coin)
    return marginal, part


@scenario(AutoNormal)
def svi_with_module_local_params(make):
    with pyro.settings.context(module_local_params=True):
        trained = train(make(marginal), model=marginal)
        assert not list(pyro.get_param_store().keys())
    return trained


@scenario()
def a_torch_optimiser_on_a_scaled_loss(make):
    with pyro.settings.context(module_local_params=True):
        loss = Trace_ELBO(**PARTICLES)(model, make(model))
        loss()
        train_module(loss, scale=1e3)
    return model, loss.guide


@scenario()
def lightning_with_a_validation_pass(make):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.loss = Trace_ELBO(**PARTICLES)(model, make(model))
            self.loss()

        def training_step(self, *_):
            return self.loss()

        def validation_step(self, *_):
            return self.loss()

        def configure_optimizers(self):
            return torch.optim.Adam(self.loss.parameters(), lr=0.05, betas=(0.9, 0.9))

    with pyro.settings.context(module_local_params=True):
        module, rows = Module(), torch.utils.data.DataLoader(range(STEPS // 2))
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, limit_val_batches=1, **quiet)
        trainer.fit(module, rows, rows)
    return model, module.loss.guide


@scenario(AutoNormal)
def the_store_is_loaded_during_training(make):
    guide, optim = make(marginal), annealed()
    train(guide, steps=2, model=marginal, optim=optim)
    pyro.get_param_store().set_state(copy.deepcopy(pyro.get_param_store().get_state()))
    return train(guide, model=marginal, optim=optim)


@scenario()
def a_new_guide_predicts_from_a_loaded_store(make):
    train(make(model))
    state = copy.deepcopy(pyro.get_param_store().get_state())
    pyro.clear_param_store()
    pyro.get_param_store().set_state(state)
    return model, make(model)


@scenario()
def a_new_guide_predicts_in_the_scope_of_an_old_one(make):
    with pyro.get_param_store().scope() as state:
        _, old = train(make(model))
    with pyro.get_param_store().scope(state):
        (guide := make(model))()
    assert guide is not old
    return model, guide


@scenario(AutoNormal)
def a_hand_written_loop_that_accumulates_and_clips(make):
    guide, loss = make(marginal), Trace_ELBO(**PARTICLES).differentiable_loss
    with poutine.trace(param_only=True) as capture:
        loss(marginal, guide)
    parameters = [site["value"].unconstrained() for site in capture.trace.nodes.values()]
    optimiser = torch.optim.SGD(parameters, lr=0.15)
    for step in range(STEPS):
        loss(marginal, guide).backward()
        if step % 2:
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimiser.step()
            optimiser.zero_grad(set_to_none=False)
    return marginal, guide


@scenario(AutoNormal)
def the_data_change_late_in_training(make):
    def with_data(y=3.0):
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(a, 1.49**0.5), obs=torch.tensor(y))

    guide, optim = make(with_data), pyro.optim.Adam({"lr": 0.1, "betas": (0.5, 0.999)})
    svi = SVI(with_data, guide, optim, Trace_ELBO(**{**PARTICLES, "num_particles": 256}))
    for y in [0.0] * 200 + [3.0] * 40:
        svi.step(y)
    return with_data, guide


@scenario(AutoNormal)
def kl_annealing(make):
    weight = 1.0

    def annealed_model():
        with poutine.scale(scale=weight):
            a = pyro.sample("a", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(a, 1.49**0.5), obs=torch.tensor(3.0))

    guide, optim = make(annealed_model), pyro.optim.Adam({"lr": 0.15, "betas": (0.5, 0.9)})
    loss = Trace_ELBO(**{**PARTICLES, "num_particles": 256})
    for step in range(STEPS):
        weight = min(1.0, 0.02 + (step / (STEPS - 20)) ** 2)
        SVI(annealed_model, poutine.scale(guide, weight), optim, loss).step()
    return annealed_model, guide


@scenario(AutoNormal)
def an_argument_that_looks_like_a_loader(make):
    def of_pairs(pairs, noise=1.49**0.5):
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        for number, (x, y) in enumerate(pairs):
            pyro.sample(f"y{number}", dist.Normal(a * x, noise), obs=y)

    pairs, guide = [(torch.tensor(1.0), torch.tensor(3.0))], make(of_pairs)
    train(partial(guide, pairs), model=partial(of_pairs, pairs))
    return of_pairs, guide, pairs


@scenario()
def a_new_guide_loads_a_state_dict(make):
    state = copy.deepcopy(train(make(model))[1].state_dict())
    pyro.clear_param_store()
    (guide := make(model))()
    guide.load_state_dict(state)
    return model, guide


@scenario()
def a_loaded_optimiser_keeps_its_rate(make):
    guide, optim = make(model), annealed()
    train(guide, optim=optim)
    states = copy.deepcopy([pyro.get_param_store().get_state(), optim.get_state()])
    pyro.clear_param_store()
    guide, optim = make(model), annealed()
    pyro.get_param_store().set_state(states[0])
    optim.set_state(states[1])
    train(guide, steps=1, optim=optim)
    rates = [state["param_groups"][0]["lr"] for state in optim.get_state().values()]
    assert rates == pytest.approx([0.2 * 0.98 ** (STEPS + 1)] * 3)
    return model, guide


def independent():
    marginal()
    pyro.sample("other", dist.Gamma(5.0, 1.0))


@scenario(AutoNormal)
def two_guides_in_one_function(make):
    parts = [make(poutine.block(independent, expose=[name])) for name in ("other", "a")]
    return train(lambda: [part() for part in parts], model=independent)


@scenario()
def two_parts_of_a_guide_list(make):
    guide = AutoGuideList(independent)
    for name in ("other", "a"):
        guide.append(make(poutine.block(independent, expose=[name])))
    return train(guide, model=independent)


@pytest.mark.parametrize(("function", "make"), SCENARIOS)
def test_the_guide_learns_the_posterior(function, make):
    check(*function(make))


def shard(y):
    a = pyro.sample("a", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", 2, subsample=y):
        pyro.sample("y", dist.Normal(a, 2.98**0.5), obs=y)


@pytest.mark.skipif(sys.platform == "win32", reason="The ranks are forked.")
def test_two_processes_learn_the_posterior_of_both_their_shards():
    run_on_two_ranks("tests.guides.test_pyro_scenarios")


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    rank = int(os.environ["RANK"])
    own = torch.tensor([[-1.0], [7.0]])[rank]
    pyro.set_rng_seed(rank)
    pyro.settings.set(module_local_params=True)
    for kind in (AutoLowRankMultivariateNormal, AutoSWAG):
        replica = Trace_ELBO(**{**PARTICLES, "max_plate_nesting": 1})(shard, kind(shard))
        replica(own)
        train_module(DistributedDataParallel(replica), own)
        check(shard, replica.guide, own)
    torch.distributed.destroy_process_group()
