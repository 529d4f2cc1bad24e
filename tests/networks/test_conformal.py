import pytest
import torch
from torch import distributions as dist
from torch import nn

from pyro_swag import Predictor, SWAGError, predict
from pyro_swag.networks.likelihoods import Gaussian
from tests.core.scenarios import rng
from tests.networks.scenarios import collected, mlp, rows

X = rows(6000, 4)
LABELS = torch.multinomial((2 * X[:, :3]).softmax(-1), 1, generator=rng(1))[:, 0]
VALUES = X[:, :3] + rows(6000, 3, seed=1) ** 3 * torch.tensor([0.1, 1.0, 10.0])


def covered(rule, prediction, targets):
    if prediction.task == "regression":
        lower, upper = rule.interval(prediction)
        return ((lower <= targets) & (targets <= upper)).float()
    return rule.sets(prediction).gather(-1, targets.long()[..., None])[..., 0].float()


@pytest.mark.parametrize("step", [1e-4, 1.0], ids=["far too narrow", "far too wide"])
@pytest.mark.parametrize(
    ("likelihood", "targets"),
    [
        ("categorical", LABELS),
        ("multilabel", VALUES > 0),
        ("gaussian", VALUES),
        (Gaussian(0.01), VALUES),
        (lambda out: dist.Independent(dist.Normal(out, 1.0), 1), VALUES),
    ],
)
def test_each_output_is_covered_whatever_the_width(likelihood, targets, step):
    predictor = Predictor(collected(mlp(), step), likelihood, 5)
    rule = predictor((X[:3000], targets[:3000])).conformal(0.9)
    coverage = covered(rule, predictor(X[3000:]), targets[3000:]).mean(0)
    assert (coverage - 0.9).abs().max() < 0.025  # Three standard errors.


def test_the_coverage_holds_on_average_with_nine_rows():
    """The rank is ⌈10 × 0.75⌉ = 8 of 9, which covers 8/10. A plain quantile would cover 7/10."""
    predictor = Predictor(collected(mlp()), num_samples=2)
    test = predictor(X[3000:])
    parts = zip(X[:1800].split(9), LABELS[:1800].split(9), strict=True)
    shares = [covered(predictor(p).conformal(0.75), test, LABELS[3000:]).mean() for p in parts]
    assert torch.stack(shares).mean().item() == pytest.approx(0.8, abs=0.03)


def test_the_threshold_is_an_order_statistic_of_the_scored_targets():
    net = nn.Linear(1, 1)
    net.register_forward_hook(lambda module, inputs, output: 0 * output)
    found = predict(collected(net), (X[:99, :1], torch.arange(1.0, 100)), Gaussian(2.0), 2)
    assert found.conformal(0.55).threshold == 27.5
    swag, ignored = (
        collected(mlp()).variant("swa"),
        LABELS[:60].index_fill(0, torch.arange(30), -100),
    )
    expected = predict(swag, (X[30:60], LABELS[30:60])).conformal(0.8).threshold
    assert predict(swag, (X[:60], ignored)).conformal(0.8).threshold == pytest.approx(expected)


def test_bad_requests():
    swag = collected(mlp())
    labelled, regression = (
        predict(swag, (X[:9], LABELS[:9])),
        predict(swag, (X, VALUES), "gaussian"),
    )
    for call, message in [
        (lambda: labelled.conformal(0.95), "at least 19"),
        (lambda: labelled.conformal(90), "level"),
        (lambda: predict(swag, X[:9]).conformal(), "no targets"),
        (lambda: labelled.conformal(0.9).interval(labelled), "use sets"),
        (lambda: regression.conformal().sets(labelled), "Use interval"),
        (
            lambda: regression.conformal().interval(predict(collected(mlp(2)), X, "gaussian")),
            "3 out",
        ),
    ]:
        with pytest.raises(SWAGError, match=message):
            call()
