"""Two gloo processes on loopback, launched once, against the answers of one process."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

from pyro_swag import MultiSWAG, SWAGError, predict
from pyro_swag.analysis.diagnose import diagnose
from pyro_swag.core.errors import StateError
from pyro_swag.integrations.distributed import ShardedSWAG, predict_across_ranks
from tests.integrations import two_ranks
from tests.integrations.launch import run_on_two_ranks
from tests.integrations.two_ranks import BATCHES, NOISE, X, network, seeded, summary, train, trained

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
LOOSE = {"rtol": 0, "atol": 0.01}  # Adam enlarges differences of rounding.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, net = tmp_path_factory.mktemp("two_ranks"), network()
    halfway = train(net, ShardedSWAG(net, rank=4), range(3))
    dcp.save({"net": net.state_dict(), "swag": halfway}, checkpoint_id=folder / "from_one")
    run_on_two_ranks(two_ranks.__name__, folder)
    return folder


@pytest.fixture(scope="module")
def seen(folder):
    """For each scenario, what rank 0 and rank 1 saw."""
    ranks = [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]
    return {scenario: [results[scenario] for results in ranks] for scenario in ranks[0]}


def joined(first, second):
    """Whole flat weights from two ranks' shards, which split each weight's first dimension."""
    parts = []
    for name, tensor in network().named_parameters():
        dim = first[name].dim() - tensor.dim()
        parts.append(torch.cat([first[name], second[name]], dim).flatten(dim))
    return torch.cat(parts, -1)


def loaded(path, rank=4):
    swag = ShardedSWAG(network(), rank=rank)
    dcp.load({"swag": swag}, checkpoint_id=path)
    return swag


def assert_same_posterior(swag, expected):
    assert swag.num_snapshots == expected.num_snapshots
    assert_close(swag.posterior().mean, expected.posterior().mean)
    covariances = (each.posterior().covariance_matrix for each in (swag, expected))
    assert_close(*covariances, rtol=1e-3, atol=1e-7)


def test_data_parallel_ranks_hold_the_posterior_of_one_process(seen):
    first, second = seen["data_parallel"]
    assert_close(first, second, rtol=0, atol=0)
    swag = trained(seed=9)
    swag.load_state_dict(first["state"])
    assert_same_posterior(swag, trained())


def test_restarts_on_two_ranks_are_those_of_one_process_with_all_the_rows(seen):
    swag = two_ranks.explored(trained(), BATCHES)
    expected = summary(predict(swag, BATCHES, NOISE, 5, generator=seeded(0)))
    for rank in seen["restarts"]:
        assert_close(rank["restarts"], [each.point for each in swag.collection.restarts], **LOOSE)
        assert_close(rank["spread"], expected, **LOOSE)
        assert rank["gathered"] == [2, 2]


@pytest.mark.parametrize("case", ["normalised", "fitted"])
def test_ranks_that_explore_together_hold_one_posterior(seen, case):
    assert_close(*(rank[case] for rank in seen["restarts"]))


def test_a_sharded_collector_tunes_alike_on_all_ranks_and_can_centre_on_the_last_weights(seen):
    first, second = seen["fully_sharded"]
    assert first["tuning"] == second["tuning"] and first["tuning"]["centre"]
    assert_close([first["last"], second["last"]], [trained().weights.network(X).detach()] * 2)


def test_each_rank_keeps_only_its_shard(seen):
    assert [rank["kept"] for rank in seen["fully_sharded"]] == [(4, 18), (4, 8)]
    assert [rank["one_sided"] for rank in seen["fully_sharded"]] == [(2, 1), (2, 0)]


@pytest.mark.parametrize("seeds", ["alike", "unlike"])
def test_the_shards_of_a_draw_have_the_joint_covariance(seen, seeds):
    draws = joined(*(rank[seeds] for rank in seen["fully_sharded"]))
    expected = trained().posterior()
    whitened = torch.linalg.solve_triangular(
        expected.scale_tril, (draws - expected.mean).T, upper=False
    )
    tolerance = 6 / two_ranks.DRAWS**0.5
    assert whitened.mean(1).abs().max() < tolerance
    assert (whitened.cov() - torch.eye(len(whitened))).abs().max() < tolerance


def test_replicas_of_a_shard_get_the_same_draws(seen):
    first, second = (rank["draws"] for rank in seen["replicated"])
    assert torch.equal(first, second) and first.std(0).min() > 0


def test_a_sharded_prediction_averages_the_whole_draws(seen):
    first, second = seen["fully_sharded"]
    net, outputs = network(), []
    for shards in zip(first["draws"], second["draws"], strict=True):
        nn.utils.vector_to_parameters(joined(*shards), net.parameters())
        outputs.append(net(X).detach())
    expected = torch.stack(outputs).mean(0)
    assert_close([first["predicted"], second["predicted"]], [expected[::2], expected[1::2]])


def test_a_sharded_prediction_refreshes_copies_of_the_batchnorm_statistics(seen):
    expected = predict(trained(nn.BatchNorm1d).variant("swa"), BATCHES, NOISE, bn_data=BATCHES)
    for rank in seen["sharded_batchnorm"]:
        assert_close(rank, {**summary(expected), "intact": True})


def test_a_sharded_predictor_serves_but_makes_no_copies_of_the_network(seen):
    for rank in seen["sharded_serving"]:
        assert_close(rank["served"], rank["streamed"])
        assert all("sharded" in refusal for refusal in rank["refusals"])


def test_two_ranks_checkpoint_loads_in_one_process_with_its_tuning(folder, seen):
    swag, expected = loaded(folder / "from_two"), trained()
    assert_same_posterior(swag, expected)
    noise = expected.variant("swa").tune(BATCHES, "gaussian").noise
    tuned = [swag.variant("swa").tuning.noise, *(rank["noise"] for rank in seen["fully_sharded"])]
    assert tuned == pytest.approx([noise] * 3, rel=1e-3)
    assert_close(swag.swa_network()(X), expected.swa_network()(X))


def test_resuming_at_another_world_size_equals_an_uninterrupted_run(folder):
    assert_same_posterior(loaded(folder / "resumed"), trained())


def test_a_checkpoint_of_another_rank_overwrites_nothing(folder):
    net = network()
    swag = train(net, ShardedSWAG(net, rank=2), seed=1)
    before = swag.posterior()
    with pytest.raises(dcp.CheckpointException, match="header for rank=2"):
        dcp.load({"swag": swag}, checkpoint_id=folder / "from_two")
    with pytest.raises(StateError, match="header for rank=2"):
        swag.load_state_dict(loaded(folder / "from_two").state_dict())
    damaged = {**swag.state_dict(), "mean/3.bias": torch.tensor([torch.nan])}
    with pytest.raises(StateError, match="damaged: 'mean/3.bias'"):
        swag.load_state_dict(damaged)
    assert_close(swag.posterior().covariance_matrix, before.covariance_matrix, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("scenario", "case", "message"),
    [
        ("fully_sharded", "too_few", "needs at least 2 snapshots"),
        ("fully_sharded", "uneven", "out of step"),
        ("fully_sharded", "gradient", "needs whole weights"),
        ("fully_sharded", "joint", "needs whole weights"),
        ("fully_sharded", "tuned_apart", "different validation batches"),
        ("fully_sharded", "callback", "use pyro_swag.integrations.distributed.ShardedSWAG"),
        ("fully_sharded", "explore", "cannot explore"),
        ("restarts", "apart", "explored them apart"),
        ("spread_draws", "other_inputs", "different inputs"),
        ("spread_draws", "other_posterior", "different posteriors"),
        ("spread_draws", "one_bad_call", "num_samples must be"),
    ],
)
def test_a_mistake_is_refused_on_both_ranks(seen, scenario, case, message):
    for rank in seen[scenario]:
        assert message in rank[case]


def test_one_ranks_divergence_is_refused_by_both(seen):
    for rank in seen["fully_sharded"]:
        message, count = rank["diverged"]
        assert message.startswith("DivergenceError") and count == 6


@pytest.mark.parametrize("case", ["swag", "synced", "swa"])
def test_draws_spread_over_ranks_give_the_answer_of_one_process(seen, case):
    swag = trained(nn.BatchNorm1d)
    posterior = swag.variant("swa") if case == "swa" else swag
    expected = summary(predict(posterior, BATCHES, NOISE, 5, BATCHES, seeded(0)))
    assert_close([rank[case] for rank in seen["spread_draws"]], [expected] * 2)


@pytest.mark.parametrize("case", ["spread", "gathered"])
def test_members_spread_unevenly_give_the_multiswag_of_one_process(seen, case):
    mixture = MultiSWAG([trained(nn.BatchNorm1d, seed, variant="empirical") for seed in range(3)])
    expected = summary(predict(mixture, BATCHES, NOISE, 8, False))
    assert_close([rank[case] for rank in seen["spread_members"]], [expected] * 2)


def test_members_on_ranks_seeded_alike_do_not_share_their_noise(seen):
    assert seen["spread_members"][0]["twins"].mean() > 1e-4


def test_without_a_process_group_spreading_is_plain_prediction():
    swag = trained()
    spread, plain = (
        summary(function(swag, BATCHES, NOISE, 3, generator=seeded(0)))
        for function in (predict_across_ranks, predict)
    )
    assert_close(spread, plain)
    with pytest.raises(SWAGError, match="split"):
        predict_across_ranks(swag, X, NOISE, split="rows")


def test_diagnosing_a_shard_is_refused():
    net = network()
    with pytest.raises(SWAGError, match="no trajectory"):
        diagnose(train(net, ShardedSWAG(net), range(30)))
