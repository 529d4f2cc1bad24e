import pytest
import torch
from torch.utils import data

from pyro_swag import SWAGWarning
from pyro_swag.core.loaders import check_sampler

ROWS = data.TensorDataset(torch.arange(30.0))


class Endless(data.Sampler):
    def __iter__(self):
        while True:
            yield from range(30)


class Unsized(data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": data.WeightedRandomSampler(torch.ones(30), 30)}, "repeats"),
        ({"sampler": data.RandomSampler(ROWS, replacement=True)}, "repeats"),
        ({"sampler": data.RandomSampler(ROWS, num_samples=45)}, "repeats"),
        ({"sampler": data.SubsetRandomSampler([1, 2, 2])}, "repeats"),
        ({"sampler": Endless()}, "repeats"),
        ({"batch_sampler": [[0, 1], [1, 2]]}, "repeats"),
        ({"sampler": data.RandomSampler(ROWS, num_samples=20)}, "20 of 30"),
        ({"sampler": data.WeightedRandomSampler(torch.ones(30), 9, False)}, "9 of 30"),
        ({"sampler": data.DistributedSampler(ROWS, 2, 0)}, "15 of 30"),
        ({"batch_sampler": data.BatchSampler(range(30), 8, drop_last=True)}, "last 6 rows"),
        ({"sampler": data.BatchSampler(range(30), 8, True), "batch_size": None}, "last 6 rows"),
        ({"dataset": Unsized(), "batch_size": 8, "drop_last": True}, "drop_last=False"),
    ],
)
def test_samplers_that_change_the_data_are_noticed(options, message):
    with pytest.warns(SWAGWarning, match=message):
        check_sampler("The loader", data.DataLoader(**{"dataset": ROWS, **options}))


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"batch_size": 10, "drop_last": True},
        {"sampler": data.SubsetRandomSampler(range(5))},
        {"sampler": data.WeightedRandomSampler(torch.rand(30), 30, replacement=False)},
        {"batch_sampler": list(torch.arange(30).split(7))},
    ],
)
def test_samplers_that_give_each_chosen_row_once_pass_and_draw_nothing(options, recwarn):
    before = torch.get_rng_state()
    check_sampler("The loader", data.DataLoader(ROWS, **options))
    assert not recwarn and torch.get_rng_state().equal(before)
