import torch

from examples.bayesian_cnn import run


def stripes(rows):
    """Noisy images whose label says which band is bright."""
    labels = torch.randint(10, (rows,))
    bands = torch.arange(28) // 2 == labels[:, None]
    return bands[..., None] + 0.3 * torch.randn(rows, 28, 28), labels


def test_all_three_methods_learn_and_the_last_layer_is_exported(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("pyro_swag.baselines.network_guides.SVI_STOPS", (8, 16))
    monkeypatch.setattr("pyro_swag.baselines.network_guides.FISHER_BATCHES", 10)
    table = run(stripes(320), stripes(50), tmp_path, epochs=15)
    assert [*table.index] == ["SWAG", "SVI", "Laplace"] and (table["accuracy"] > 0.9).all()
    assert "net.head.bias[9]" in capsys.readouterr().out
