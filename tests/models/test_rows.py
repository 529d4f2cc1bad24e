"""Which sites hold a loader's rows, and who scales them, is read from the model."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.autoguide import init_to_value
from pyro.infer.reparam import ConjugateReparam
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from pyro_swag import SWAGError
from pyro_swag.models.target import Target
from tests.models.potentials import (
    POINTS,
    assert_close,
    batches_of,
    declared,
    linear,
    linear_losses,
    loader,
    losses,
    rows,
    target_of,
    weights,
)

X, Y = rows()


def scaled(factor):
    def model(x, y):
        w = weights()
        with pyro.plate("rows", len(x)), poutine.scale(scale=factor(x)):
            pyro.sample("y", dist.Normal(x @ w, 1.0), obs=y)

    return model


def without_plate(x, y):
    pyro.sample("y", dist.Normal(x @ weights(), 1.0).to_event(1), obs=y)


def scaled_inside_a_factor(x, y):
    terms = dist.Normal(x @ weights(), 1.0).log_prob(y)
    with pyro.plate("rows", len(x)):
        pyro.factor("y", terms * 60 / len(x))


def summed_and_scaled(x, y):
    terms = dist.Normal(x @ weights(), 1.0).log_prob(y)
    with poutine.scale(scale=60 / len(x)):
        pyro.factor("y", terms.sum())


def fixed_length(x, y):
    linear(x.view(15, 2), y.view(15))


def fixed_subsample(x, y):
    declared(x.view(15, 2), y)


MODELS = [linear, declared, without_plate, scaled_inside_a_factor, summed_and_scaled]


@pytest.mark.parametrize("model", [*MODELS, fixed_length, fixed_subsample])
def test_the_exact_pass_and_the_stream_stand_for_all_the_rows(model):
    target = target_of(model, loader(X, Y, size=15, shuffle=True))
    assert_close(losses(target), linear_losses(X, Y))
    assert_close(losses(target, batches_of(target, 4)), linear_losses(X, Y))
    assert (target.data.num_rows, target.data.num_batches) == (60, 4)


@pytest.mark.parametrize("factor", [0.5, 2.0])
def test_a_fixed_factor_too_small_to_be_the_batch_scale_is_a_weight(factor):
    target = target_of(scaled(lambda x: factor), loader(X, Y))
    assert_close(losses(target), linear_losses(X, Y, factor))


@pytest.mark.parametrize("factor", [60 / 16, 4, 9.0])
def test_a_fixed_factor_that_could_be_the_batch_scale_is_refused(factor):
    with pytest.raises(SWAGError, match="could be a weight.*If it is N/B, remove it"):
        target_of(scaled(lambda x: factor), loader(X, Y))


@pytest.mark.parametrize("gaps", [[0, 1, 40], [40, 41, 59]])
def test_a_model_that_drops_its_missing_rows(gaps):
    y = Y.clone().index_fill(0, torch.tensor(gaps), torch.nan)
    kept = ~y.isnan()
    target = target_of(lambda x, y: linear(x[y == y], y[y == y]), loader(X, y))
    assert_close(losses(target), linear_losses(X[kept], y[kept]))
    with pytest.raises(SWAGError, match="95.0% of the rows that the plate 'rows' declares"):
        losses(target_of(lambda x, y: declared(x[y == y], y[y == y]), loader(X, y)))


def test_two_data_sets_batched_together_and_labels_that_rarely_change():
    def model(x, y, other_x, other_y):
        w = weights()
        pyro.sample("y", dist.Normal(x @ w, 1.0).to_event(1), obs=y)
        with pyro.plate("other", len(other_x)):
            pyro.sample("z", dist.Normal(other_x @ w, 1.0), obs=other_y)

    y = (torch.arange(60) >= 58).float()
    batches = list(
        zip(X[:48].split(12), Y[:48].split(12), X[48:].split(3), y[48:].split(3), strict=True)
    )
    assert_close(losses(target_of(model, batches)), linear_losses(X, torch.cat([Y[:48], y[48:]])))


def test_a_prior_that_depends_on_the_batch_is_refused():
    def model(y):
        w = pyro.sample("w", dist.Normal(y.mean(), 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(w, 1.0), obs=y)

    with pytest.raises(SWAGError, match="'w' depends on the batch"):
        target_of(model, loader(Y))


def test_a_plate_that_subsamples_a_batch_is_refused():
    def model(x, y):
        w = weights()
        with pyro.plate("rows", len(x), subsample_size=4) as chosen:
            pyro.sample("y", dist.Normal(x[chosen] @ w, 1.0), obs=y[chosen])

    with pytest.raises(SWAGError, match="subsamples within the loader's batches"):
        target_of(model, loader(X, Y))


def subsampling(features):
    def model(x, y):
        w = weights()
        with pyro.plate("rows", len(x), subsample_size=15) as chosen:
            pyro.sample("y", dist.Normal(features(x[chosen]) @ w, 1.0), obs=y[chosen])

    return model


def through_numpy(x, y):
    linear(torch.from_numpy(x - x.mean(0)), torch.from_numpy(y))


RARE = torch.stack([X[:, 0], torch.arange(60.0) % 15 == 3], 1)
COUPLED = {
    "centred": (lambda x, y: linear(x - x.mean(0), y), loader(X, Y, shuffle=True)),
    "standardised targets": (lambda x, y: linear(x, y / y.std()), loader(X, Y)),
    "a rare dummy": (lambda x, y: linear(x - x.mean(0) * torch.eye(2)[1], y), loader(RARE, Y)),
    "large targets": (lambda x, y: linear(x - x.mean(0), y), loader(X, Y + 1e5)),
    "one row a batch": (lambda x, y: linear(x - x.mean(0), y), loader(X, Y, size=1)),
    "a fixed length": (lambda x, y: fixed_length(x - x.mean(0), y), loader(X, Y, size=15)),
    "a series": (lambda x, y: linear(x.cumsum(0), y), list(loader(X, Y))),
    "a trend": (lambda x, y: linear(x + torch.arange(len(x))[:, None], y), loader(X, Y)),
    "normalised weights": (scaled(lambda x: x[:, 0].softmax(0)), loader(X, Y)),
    "arrays": (through_numpy, [(x.numpy(), y.numpy()) for x, y in loader(X, Y)]),
    "a plate": (subsampling(lambda x: x - x.mean(0)), X, Y),
}


@pytest.mark.parametrize("case", COUPLED)
def test_a_statistic_of_the_batch_can_be_trained_on_but_has_no_exact_pass(case):
    model, *args = COUPLED[case]
    target = Target.of(model, init_to_value(values={"w": torch.zeros(2)}), (*args,), {})
    assert losses(target, batches_of(target, 2)).isfinite().all()
    with pytest.raises(SWAGError, match="'y'.*other rows in its batch.*all the rows at once"):
        losses(target)


def test_a_statistic_of_all_the_rows_is_no_fault():
    def model(x, y):
        subsampling(lambda x: x)(x - x.mean(0), y)

    assert_close(losses(target_of(model, X, Y)), linear_losses(X - X.mean(0), Y))


@pytest.mark.parametrize("size", [15, 16])
def test_rows_along_the_second_axis(size):
    def model(x, y):
        w = weights()
        with pyro.plate("rows", x.shape[1]), poutine.scale(scale=60 / x.shape[1]):
            pyro.sample("y", dist.Normal(w @ x, 1.0), obs=y[0])

    target = target_of(model, [(x.T, y[None]) for x, y in loader(X, Y, size=size)])
    assert target.data.num_rows == 60
    assert_close(losses(target), linear_losses(X, Y))


def test_one_subject_a_batch_on_a_shared_grid_of_times():
    def model(times, y, subject):
        linear(times, y - subject)

    batches = [(X[:12], y + n, n) for n, y in enumerate(Y.split(12))]
    assert_close(losses(target_of(model, batches)), linear_losses(X[:12].repeat(5, 1), Y))


class Again:
    """An iterable of the user's own, whose sampler cannot be seen."""

    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


class Unshared(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


class SharedOut(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        own = slice(worker.id, None, worker.num_workers) if worker else slice(None)
        return zip(X[own], Y[own], strict=True)


NORM = nn.BatchNorm1d(2, affine=False)
MISSTATED = {
    "twice the rows": ("200.0% of the rows", declared, 2 * list(loader(X, Y))),
    "some batches": ("53.3% of the rows", declared, list(loader(X, Y))[:2]),
    "one batch": ("26.7% of the rows", declared, X[:16], Y[:16]),
    "hidden drop_last": (
        "different totals",
        linear,
        Again(lambda: loader(X, Y, shuffle=True, drop_last=True)),
    ),
    "resampling": (
        "different totals",
        scaled(lambda x: 60 / len(x)),
        Again(lambda: ((X[rows], Y[rows]) for rows in torch.randint(60, (4, 15)))),
    ),
    "augmentation": (
        "different totals",
        linear,
        Again(lambda: ((x + torch.randn_like(x), y) for x, y in loader(X, Y))),
    ),
    "workers": ("every row is repeated", linear, DataLoader(Unshared(), 16, num_workers=2)),
    "BatchNorm": ("statistics of the batch", lambda x, y: linear(NORM(x), y), loader(X, Y)),
    "BatchNorm in a plate": ("statistics of the batch", subsampling(NORM), X, Y),
}


@pytest.mark.parametrize("case", MISSTATED)
def test_batches_that_misstate_the_data_can_be_trained_on_but_have_no_exact_pass(case):
    message, *given = MISSTATED[case]
    target = target_of(*given)
    assert losses(target, batches_of(target, 2)).isfinite().all()
    with pytest.raises(SWAGError, match=message):
        losses(target)


def test_workers_that_share_the_rows_out():
    target = target_of(linear, DataLoader(SharedOut(), 16, num_workers=2))
    assert_close(losses(target), linear_losses(X, Y))


def test_batches_from_a_reused_buffer_are_copied():
    def fill():
        x, y = np.empty((10, 2), np.float32), torch.empty(10)
        for start in range(0, 60, 10):
            x[:] = X[start : start + 10]
            yield x, y.copy_(Y[start : start + 10])

    class Reused:
        __iter__ = staticmethod(fill)

    target = target_of(linear, Reused())
    assert_close(losses(target), linear_losses(X, Y))
    assert_close(losses(target, batches_of(target, 6)), linear_losses(X, Y))


def test_a_loader_too_large_to_keep_is_read_for_each_pass(monkeypatch):
    class Counted(IterableDataset):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return ((X[part], Y[part]) for part in torch.randperm(60).split(8))

    monkeypatch.setattr("pyro_swag.models.sources.CACHE_BYTES", 100)
    source = Counted()
    target = target_of(linear, source)
    assert_close(losses(target), linear_losses(X, Y))
    before = source.passes
    assert_close(losses(target), linear_losses(X, Y))
    assert source.passes == before + 1


def test_a_list_of_bare_tensors_is_a_loader_unless_the_model_takes_it_whole():
    def one(table):
        linear(table[:, :2], table[:, 2])

    parts = list(torch.cat([X, Y[:, None]], 1).split(25))
    for model, is_loader in [(one, True), (lambda parts: one(torch.cat(parts)), False)]:
        target = target_of(model, parts)
        assert target.data.arguments.is_loader == is_loader
        assert_close(losses(target), linear_losses(X, Y))
    with pytest.raises(SWAGError, match=r"one by one, as in fit\(x, y\)"):
        target_of(linear, [X, Y])


def test_side_data_in_a_keyword_count_once():
    def model(x, y, side):
        w = weights()
        pyro.sample("side", dist.Normal(side[:, :2] @ w, 1.0).to_event(1), obs=side[:, 2])
        pyro.sample("y", dist.Normal(x @ w, 1.0).to_event(1), obs=y)

    side = torch.cat([X, Y[:, None]], 1)[45:].numpy()
    target = target_of(model, loader(X[:45], Y[:45], size=15), side=side)
    assert_close(losses(target), linear_losses(X, Y))


def test_a_factor_on_the_prior_alone_is_kept_beside_row_weights():
    counts = torch.arange(60.0) % 3 + 1

    def model(x, y, counts):
        with poutine.scale(scale=0.25):
            w = weights()
        with pyro.plate("rows", len(x)), poutine.scale(scale=counts):
            pyro.sample("y", dist.Normal(x @ w, 1.0), obs=y)

    expected = linear_losses(X, Y, counts) - 0.75 * linear_losses(X, Y, 0.0)
    assert_close(losses(target_of(model, loader(X, Y, counts))), expected)


def test_enumerated_rows_in_a_loader():
    def model(x, y):
        w = weights()
        with pyro.plate("rows", len(x)):
            sign = pyro.sample("sign", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
            pyro.sample("y", dist.Normal((2 * sign - 1) * (x @ w), 1.0), obs=y)

    target = target_of(model, loader(X, Y, size=15))
    expected = losses(target_of(model, X, Y))
    assert_close(losses(target), expected)
    assert_close(losses(target, batches_of(target, 4)), expected)


def test_a_list_argument_to_a_model_whose_prior_cannot_be_sampled():
    def model(parts):
        w = pyro.sample("w", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        pyro.sample("y", dist.Normal(parts[0] @ w, 1.0).to_event(1), obs=parts[1])

    expected = linear_losses(X, Y) - linear_losses(X, Y, 0.0)
    assert_close(losses(target_of(model, [X, Y])), expected)


def test_a_model_that_takes_arrays_and_scales_them_itself():
    def model(x, y):
        scaled(lambda x: 60 / len(x))(torch.from_numpy(x), torch.from_numpy(y))

    batches = [(x.numpy(), y.numpy()) for x, y in loader(X, Y)]
    assert_close(losses(target_of(model, batches)), linear_losses(X, Y))


def test_a_plate_whose_size_is_a_multiple_of_the_batch():
    def model(x, y):
        w = weights()
        with pyro.plate("rows", 4 * len(x), subsample=y):
            pyro.sample("y", dist.Normal(x @ w, 1.0), obs=y)

    assert_close(losses(target_of(model, loader(X, Y))), linear_losses(X, Y))


def test_rows_whose_latents_a_reparameteriser_draws_by_itself():
    def model(x, y):
        mean = x @ weights()
        exact = ConjugateReparam(dist.Gamma(1 + y, 1.0))
        with pyro.plate("rows", len(x)), poutine.reparam(config={"z": exact}):
            z = pyro.sample("z", dist.Gamma(mean.exp(), 1.0))
            pyro.sample("y", dist.Poisson(z), obs=y)

    counts = Y.abs().round()
    marginal = dist.GammaPoisson((POINTS @ X.T).exp(), 1.0).log_prob(counts).sum(1)
    for given in [(X, counts), (loader(X, counts, size=15),)]:
        target = target_of(model, *given)
        batches = batches_of(target, target.data.num_batches)
        assert_close(losses(target, batches), linear_losses(X, Y, 0.0) - marginal)
