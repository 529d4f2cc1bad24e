import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

from pyro_swag import SWAG, SWAGError, predict
from pyro_swag.core.errors import DivergenceError, NotFittedError
from tests.core.scenarios import assert_gaussian, dense_parts, rng
from tests.networks.scenarios import Tokens, collected, mlp, rows, wander


def recorded(net, count=7, **options):
    swag, snapshots = SWAG(net, likelihood="categorical", **options), []
    for seed in range(count):
        wander(swag, 1, seed=seed)
        snapshots.append(torch.cat([w.detach().reshape(-1) for w in net.parameters()]))
    return swag, torch.stack(snapshots)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_posterior_and_draws_are_in_named_parameters_order(layout):
    net = nn.Sequential(nn.Conv2d(2, 2, 2), nn.Linear(2, 1)).to(memory_format=layout)
    swag, snapshots = recorded(net, rank=4)
    mean, diagonal, low_rank = dense_parts(snapshots, 4)
    covariance = (diagonal + low_rank) / 2
    assert_close(swag.posterior().mean, mean.float())
    assert_close(swag.posterior(scale=2).covariance_matrix, 2 * covariance.float())
    assert_gaussian(swag.sample(5000, rng()), mean, covariance)
    assert_gaussian(swag.sample(5000, rng(), scale=4), mean, 4 * covariance)
    assert_gaussian(swag.variant("diagonal").sample(5000, rng()), mean, diagonal)


def test_point_variants_predict_from_the_mean_and_from_the_snapshots():
    swag, snapshots = recorded(nn.Linear(4, 1, bias=False), rank=3)
    x = rows(5, 4)
    swa = predict(swag.variant("swa"), x, "gaussian")
    assert_close(swa.mean[:, 0], x @ snapshots.mean(0))
    empirical = predict(swag.variant("empirical"), x, "gaussian", keep_draws=True)
    assert_close(empirical.draws[..., 0], snapshots[-3:].flip(0) @ x.T)
    assert_close(swag.variant("swa").sample(2), snapshots.mean(0).expand(2, 4))
    gaps = (swag.variant("empirical").sample(50)[:, None] - snapshots[-3:]).abs().amax(-1)
    assert (gaps < 1e-6).any(1).all() and (gaps < 1e-6).any(0).all()
    assert_close(parameters_to_vector(swag.swa_network().parameters()), snapshots.mean(0))


def test_draws_follow_new_snapshots():
    swag, snapshots = recorded(nn.Linear(2, 1), count=3)
    swag.sample()
    swag.collect()
    mean, diagonal, low_rank = dense_parts(torch.cat([snapshots, snapshots[-1:]]), 20)
    assert_gaussian(swag.sample(20_000, rng()), mean, (diagonal + low_rank) / 2)


@pytest.mark.parametrize(
    ("params", "names"),
    [
        (None, ["0.bias", "2.weight", "2.bias"]),
        ("2", ["2.weight", "2.bias"]),
        ("*.bias", ["0.bias", "2.bias"]),
        (["2.bias", "0.weight", "2.b*"], ["0.weight", "2.bias"]),
    ],
)
def test_subsets(params, names):
    net = mlp()
    net[0].weight.requires_grad_(False)
    assert list(SWAG(net, params=params).weights.layout.shapes) == names


def test_tied_weights_count_once_under_either_name():
    assert SWAG(Tokens()).weights.layout.size == 25
    assert list(SWAG(Tokens(), params="head.weight").weights.layout.shapes) == ["embedding.weight"]


def test_names_may_carry_a_wrapper_prefix():
    swag = SWAG(nn.DataParallel(mlp()), params=["module.2.bias", "0.bias"])
    assert list(swag.weights.layout.shapes) == ["0.bias", "2.bias"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SWAG(mlp(), params=["2", "head"]), "'head' matches no weight.*0.weight"),
        (lambda: SWAG(mlp(), params=mlp().parameters()), "names or glob patterns"),
        (lambda: SWAG(mlp(), params=nn.Linear(1, 1)), "names or glob patterns"),
        (lambda: SWAG(mlp().requires_grad_(False)), "No weights"),
        (lambda: SWAG(nn.LazyLinear(2)), "lazy"),
        (lambda: SWAG(lambda x: x), "AutoSWAG"),
        (lambda: SWAG(mlp(), rank=0), "rank"),
        (lambda: SWAG(mlp(), rank=10**13), "Lower the rank"),
        (lambda: SWAG(mlp(), variant="full"), "variant must be"),
        (lambda: SWAG(mlp(), variant="empirical", sketch=True), "keeps no snapshots"),
        (lambda: collected(mlp()).sample(0), "number of draws"),
        (lambda: collected(mlp()).sample(10**13), "Draw fewer"),
        (lambda: collected(mlp()).posterior(scale=-1), "scale"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(SWAGError, match=message):
        make()


def test_too_few_identical_and_diverged_snapshots():
    net = mlp()
    swag = SWAG(net, likelihood="categorical")
    for message in ("has 0", "has 1", "identical"):
        with pytest.raises(NotFittedError, match=message):
            predict(swag, rows(2, 4))
        swag.collect()
    before = wander(swag).sample(2, rng())
    net[2].bias.data[1] = torch.nan
    with pytest.raises(DivergenceError, match="'2.bias'"):
        swag.collect()
    assert torch.equal(swag.sample(2, rng()), before)


def test_a_network_moved_to_another_dtype_keeps_its_snapshots():
    net = mlp()
    swag, snapshots = recorded(net)
    swag.sample()
    net.double()
    assert swag.sample().dtype == predict(swag, rows(2, 4)).mean.dtype == torch.float64
    net.bfloat16()
    swag.collect()
    last = parameters_to_vector(net.parameters()).detach()
    assert_close(swag.posterior().mean.float(), (snapshots.sum(0) + last) / 8)


def test_half_precision_deviations_barely_change_the_draws():
    torch.manual_seed(0)
    full = collected(mlp())
    torch.manual_seed(0)
    half = collected(mlp(), deviation_dtype=torch.bfloat16, deviation_device="cpu")
    assert half.moments.storage.nbytes * 2 == full.moments.storage.nbytes
    assert_close(half.sample(5, rng()), full.sample(5, rng()), atol=3e-3, rtol=0)


@pytest.mark.parametrize("snapshots_before", [0, 3])
def test_converting_a_collector_converts_its_statistics_and_not_its_network(snapshots_before):
    net = mlp()
    swag, snapshots = SWAG(net, rank=4, likelihood="categorical"), []
    for seed in range(6):
        if seed == snapshots_before:
            assert swag.double() is swag
        wander(swag, 1, seed=seed)
        snapshots.append(parameters_to_vector(net.parameters()).detach().double())
    tolerance = 1e-6 if snapshots_before else 1e-14
    assert_close(swag.posterior().mean, torch.stack(snapshots).mean(0), atol=tolerance, rtol=0)
    assert swag.sample(2).dtype == swag.moments.rows.dtype == torch.float64
    assert predict(swag, rows(5, 4)).mean.dtype == net[0].weight.dtype == torch.float32
    assert swag.float().sample(2).dtype == torch.float32
    assert swag.half().sample(2).dtype == torch.float32


def test_a_converted_collector_stays_so_through_snapshots_and_loading():
    swag = collected(mlp().double()).float()
    wander(swag, 1).load_state_dict(collected(mlp().double()).state_dict())
    assert swag.sample(1).dtype == torch.float32
