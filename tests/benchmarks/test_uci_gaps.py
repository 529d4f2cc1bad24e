import math

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector

from benchmarks import uci_gaps
from benchmarks.uci_gaps import network, stacked_forward


def test_the_stack_computes_what_each_network_does():
    networks, x = [network(3) for _ in range(2)], torch.randn(2, 5, 3)
    weights = torch.stack([parameters_to_vector(net.parameters()) for net in networks])
    expected = torch.stack([net(rows) for net, rows in zip(networks, x, strict=True)])
    torch.testing.assert_close(stacked_forward(weights, x), expected)


def test_text_files_give_the_same_rows_as_archives(tmp_path):
    table = np.random.default_rng(0).normal(size=(20, 3))
    np.savez(tmp_path / "boston.npz", x=table[:, :2], y=table[:, 2])
    folder = tmp_path / "text" / "bostonHousing" / "data"
    folder.mkdir(parents=True)
    for name, values in {"data": table, "index_features": [0, 1], "index_target": [2]}.items():
        np.savetxt(folder / f"{name}.txt", values)
    np.testing.assert_equal(*(uci_gaps.read(f, "boston") for f in (tmp_path, tmp_path / "text")))


def test_a_gap_is_the_middle_third_of_its_feature_and_no_row_is_used_twice():
    x = np.random.default_rng(0).normal(size=(90, 2))
    split = uci_gaps.GapSplit.of(x, np.arange(90.0), feature=1, seed=0)
    low, high = split.gap[0][:, 1].aminmax()
    others = torch.cat([split.train[0], split.validation[0], split.familiar[0]])[:, 1]
    assert (others < low).sum() == (others > high).sum() == len(split.gap[0]) == 30
    assert len(torch.cat([y for _, y in vars(split).values()]).unique()) == 90


def test_every_method_bridges_a_gap_in_a_line(tmp_path):
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, size=(1200, 1))
    y = x[:, 0] + 0.5 * random.normal(size=1200)
    np.savez(tmp_path / "line.npz", x=x, y=y)
    folders = ["--data", str(tmp_path), "--output", str(tmp_path)]
    results = uci_gaps.main([*folders, "--sets", "line", "--seeds", "0", "--steps", "200"])
    noise = 0.5 / y[abs(x[:, 0]) > 1 / 3].std()
    assert len(results) == 5 and results["gap coverage"].between(0.88, 0.995).all()
    np.testing.assert_allclose(results["gap log_density"], -math.log(noise) - 1.419, atol=0.15)
