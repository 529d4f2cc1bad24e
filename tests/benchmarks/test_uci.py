import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.utils import parameters_to_vector

from benchmarks import uci, uci_gaps
from benchmarks.uci import network, stacked_forward


def test_the_stack_computes_what_each_network_does():
    networks, x = [network(3) for _ in range(2)], torch.randn(2, 5, 3)
    weights = torch.stack([parameters_to_vector(net.parameters()) for net in networks])
    expected = torch.stack([net(rows) for net, rows in zip(networks, x, strict=True)])
    torch.testing.assert_close(stacked_forward(weights, x), expected)


def test_test_rows_have_no_say_in_training_or_validation():
    table = np.random.default_rng(0).normal(size=(40, 4))
    changed = table.copy()
    changed[:5] += 100
    first, second = (uci.Split.of(t[:, :3], t[:, 3], np.arange(5)) for t in (table, changed))
    for part in ("fit", "validation", "train"):
        torch.testing.assert_close(first.rows(part, True), second.rows(part, True))
    fit, validation = (set(first.rows(part, True)[1].tolist()) for part in ("fit", "validation"))
    assert len(fit | validation) == 35 and not fit & validation


def test_text_files_give_the_same_splits_as_archives(tmp_path):
    table, tests = np.random.default_rng(0).normal(size=(20, 3)), np.array([[3, 7]])
    np.savez(tmp_path / "boston.npz", x=table[:, :2], y=table[:, 2], test_rows=tests)
    folder = tmp_path / "text" / "bostonHousing" / "data"
    folder.mkdir(parents=True)
    np.savetxt(folder / "data.txt", table)
    for name, values in {"features": [0, 1], "target": [2], "test_0": tests[0]}.items():
        np.savetxt(folder / f"index_{name}.txt", values)
    first, second = (uci.load_splits(f, "boston", 1)[0] for f in (tmp_path, tmp_path / "text"))
    torch.testing.assert_close(first.rows("test", False), second.rows("test", False))


# A thousand rows leave next to no doubt about a line, so they rightly ask for no width.
@pytest.mark.filterwarnings("ignore:The validation data are predicted as well")
def test_scores_are_those_of_the_true_model_in_the_targets_own_units(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(uci, "_TUNING_DRAWS", 5)
    random = np.random.default_rng(0)
    x = random.normal(size=(1500, 2))
    y = 1000 + 60 * x[:, 0] + 20 * random.normal(size=1500)
    np.savez(tmp_path / "yacht.npz", x=x, y=y, test_rows=np.arange(500)[None])
    uci.main(
        ["--data", str(tmp_path), "--sets", "yacht", "--steps", "240", "--output", str(tmp_path)]
    )
    assert "| SWAG, tuned |" in capsys.readouterr().out
    for row in pd.read_csv(next(tmp_path.glob("yacht-*.csv"))).itertuples():
        assert row.log_likelihood == pytest.approx(-math.log(20) - 1.419, abs=0.1)
        assert row.rmse == pytest.approx(20, rel=0.1)
        assert row.coverage == pytest.approx(0.95, abs=0.04)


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
    np.savez(tmp_path / "line.npz", x=x, y=y, test_rows=np.arange(1)[None])
    folders = ["--data", str(tmp_path), "--output", str(tmp_path)]
    results = uci_gaps.main([*folders, "--sets", "line", "--seeds", "0", "--steps", "200"])
    noise = 0.5 / y[abs(x[:, 0]) > 1 / 3].std()
    assert len(results) == 5 and results["gap coverage"].between(0.88, 0.995).all()
    np.testing.assert_allclose(results["gap log_density"], -math.log(noise) - 1.419, atol=0.15)
