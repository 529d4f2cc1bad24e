import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from scipy import stats
from torch import distributions as dist
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from pyro_swag import (
    DivergenceError,
    MultiSWAG,
    Predictor,
    SWAGError,
    SWAGWarning,
    TooLargeError,
    lift,
    predict,
)
from pyro_swag.networks.likelihoods import Bernoulli, Categorical, Gaussian, likelihood_of_loss
from tests.core.scenarios import rng
from tests.networks.scenarios import Tokens, collected, fingerprint, mlp, plain_outputs, rows

X, Y = rows(6, 4), torch.arange(6) % 3


def run(swag, inputs, likelihood="categorical", **options):
    return predict(swag, inputs, likelihood, 5, generator=rng(), **options)


def log_mean(log_densities):
    return log_densities.exp().mean(0).log()


def returning(wrap, outputs=3):
    net = mlp(outputs)
    net.register_forward_hook(lambda module, inputs, output: wrap(output))
    return collected(net)


def test_a_classifier_averages_probabilities():
    swag = collected(mlp(), step=0.5)
    each = plain_outputs(swag, 5, X).softmax(-1)
    mean, found = each.mean(0), run(swag, X, targets=Y, keep_draws=True)
    entropy = dist.Categorical(mean).entropy()
    assert_close(found.draws, each)
    assert_close(found.mean, mean)
    assert_close(found.epistemic, each.var(0, correction=0))
    assert_close(found.variance, mean * (1 - mean))
    assert_close(found.entropy, entropy)
    assert_close(found.mutual_information, entropy - dist.Categorical(each).entropy().mean(0))
    assert found.nll == pytest.approx(-mean[range(6), Y].log().mean().item())


@pytest.mark.parametrize("batch_size", [1, 4, None])
def test_uniform_predictions_score_log_ten_at_any_batch_size(batch_size):
    found = run(returning(torch.zeros_like, 10), (X, Y), batch_size=batch_size)
    assert found.nll == pytest.approx(math.log(10))


def test_a_very_wrong_prediction_keeps_a_finite_density():
    swag = returning(lambda logits: torch.tensor([0.0, 500.0, 0.0]).expand_as(logits))
    assert run(swag, X, targets=0 * Y).nll == pytest.approx(500)


def test_pixels_and_an_ignore_index():
    swag, images = collected(nn.Conv2d(2, 3, 1)), rows(2, 2, 3, 3)
    labels = torch.randint(3, (2, 3, 3), generator=rng())
    labels[0, 0] = 255
    mean = plain_outputs(swag, 5, images).softmax(2).mean(0)
    found = run(swag, images, Categorical(ignore_index=255), targets=labels)
    assert_close(found.mean, mean)
    assert_close(found.entropy, -(mean * mean.log()).sum(1))
    expected = nn.functional.nll_loss(mean.log(), labels, ignore_index=255)
    assert found.nll == pytest.approx(expected.item())


def test_a_causal_language_model_is_scored_on_the_next_token():
    swag, tokens = collected(Tokens()), torch.randint(5, (3, 4), generator=rng())
    batch = {"input_ids": tokens, "labels": tokens}
    mean = plain_outputs(swag, 5, tokens).softmax(-1).mean(0)
    expected = nn.functional.nll_loss(mean[:, :-1].log().mT, tokens[:, 1:])
    assert run(swag, batch, Categorical(shift=True)).nll == pytest.approx(expected.item())
    for inputs in (batch, (tokens, tokens)):
        with pytest.raises(SWAGError, match="shift=True"):
            run(swag, inputs)
    own = nn.functional.nll_loss(mean.log().mT, tokens)
    assert run(swag, batch, Categorical(shift=False)).nll == pytest.approx(own.item())


@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: returning(lambda logits: logits.softmax(-1).clone()), Categorical),
        (lambda: collected(nn.Sequential(mlp(), nn.Softmax(1))), Categorical),
        (lambda: collected(nn.Sequential(mlp(), nn.Sigmoid())), Bernoulli),
        (lambda: returning(lambda logits: torch.sigmoid(logits)[:, :2]), Bernoulli),
    ],
)
def test_probabilities_are_never_squashed_again(make, kind, count):
    swag, x = make(), X[:count]
    for call in (lambda: run(swag, x, kind()), lambda: Predictor(swag, kind(), 2)(x)):
        with pytest.raises(SWAGError, match=rf"{kind.__name__}\(probabilities=True\)"):
            call()
    assert_close(run(swag, x, kind(probabilities=True)).mean, plain_outputs(swag, 5, x).mean(0))


def test_logits_that_happen_to_look_like_probabilities_are_logits():
    logits = torch.tensor([0.2, 0.3, 0.5])
    swag = returning(lambda out: 0 * out.sigmoid() + logits)
    assert_close(run(swag, X).mean[0], logits.softmax(0))
    assert_close(run(swag, X, "bernoulli").mean[0], logits.sigmoid())


@pytest.mark.parametrize(
    ("outputs", "inputs"),
    [
        pytest.param(3, X, id="no targets"),
        pytest.param(3, (X, rows(6, 3)), id="numbers"),
        pytest.param(3, (X, Y.float()), id="floats"),
        pytest.param(3, (X, Y.expand(3, 6).T), id="a count for each output"),
        pytest.param(1, (X, Y), id="one count"),
        pytest.param(2, (X, 7 * Y), id="a count, for a mean and a scale"),
    ],
)
def test_the_likelihood_is_never_guessed(outputs, inputs):
    swag = collected(mlp(outputs), likelihood=None)
    for call in (lambda: predict(swag, inputs), lambda: Predictor(swag), lambda: lift(swag)):
        with pytest.raises(SWAGError, match="likelihood is unknown"):
            call()


@pytest.mark.parametrize("options", [{"inputs": [(X, Y)]}, {"inputs": X, "targets": Y}])
def test_class_labels_show_the_likelihood_once(options):
    swag = collected(mlp(), likelihood=None)
    expected = run(swag, X).mean
    assert_close(predict(swag, num_samples=5, generator=rng(), **options).mean, expected)
    swag.collect()
    assert predict(swag.variant("swa"), X).task == "categorical"


LOGITS, STEPS = rows(6, 3), rows(6, 4, 3)


@pytest.mark.parametrize(
    ("loss", "outputs", "targets", "expected"),
    [
        (F.cross_entropy, LOGITS, Y, Categorical()),
        (nn.CrossEntropyLoss(ignore_index=2, label_smoothing=0.1), LOGITS, Y, Categorical(None, 2)),
        (lambda out, y: F.nll_loss(out.log_softmax(1), y) + 1, LOGITS, Y, Categorical()),
        (lambda out, y: F.cross_entropy(out["logits"], y), {"logits": LOGITS}, Y, Categorical()),
        (
            lambda out, y: F.nll_loss(out.log(), y),
            LOGITS.softmax(1),
            Y,
            Categorical(probabilities=True),
        ),
        (F.cross_entropy, LOGITS.bfloat16(), Y, Categorical()),
        (F.cross_entropy, STEPS, Y.expand(3, 6).T, Categorical(dim=1)),
        (lambda out, y: F.cross_entropy(out.mT, y), STEPS, Y.expand(4, 6).T, Categorical()),
        (lambda out, y: F.cross_entropy(out[:, 1:].mT, y[:, 1:]), STEPS, Y.expand(4, 6).T, None),
        (nn.BCEWithLogitsLoss(), LOGITS, (LOGITS > 0).float(), Bernoulli()),
        (nn.BCELoss(), LOGITS.sigmoid(), (LOGITS > 0).float(), Bernoulli(probabilities=True)),
        (lambda out, y: F.huber_loss(out.squeeze(), y), X[:, :1], X[:, 1], Gaussian()),
        (lambda out, y: F.mse_loss(out.exp(), y), X, X, None),
        (lambda out, y: F.mse_loss(out, y.exp()), X, X, None),
        (lambda out, y: (out - y).abs().pow(1.5).mean(), X, X, None),
    ],
)
def test_the_likelihood_of_a_loss(loss, outputs, targets, expected):
    assert likelihood_of_loss(loss, outputs, targets) == expected


def test_samples_of_a_regression_are_correlated_as_the_posterior_says():
    swag, x = collected(nn.Linear(4, 1, bias=False), step=0.3), X[:3]
    found = predict(swag, x, Gaussian(0.2), 600, generator=rng(), keep_draws=True, batch_size=2)
    expected = x @ swag.posterior().covariance_matrix @ x.T + 0.04 * torch.eye(3)
    sample = found.sample(4000, rng())
    assert sample.shape == (4000, 3, 1) and torch.equal(sample, found.sample(4000, rng()))
    assert_close(sample[..., 0].T.cov(), expected, atol=0.15 * expected.max(), rtol=0)
    alone = run(swag, x, Gaussian(0.2))
    assert_close(alone.sample(4000, rng()).var(0), alone.variance, atol=0, rtol=0.1)


@pytest.mark.parametrize("keep_draws", [False, True])
def test_samples_of_labels_have_the_predicted_frequencies(keep_draws):
    swag = collected(mlp(), step=0.5)
    classes, flags = (run(swag, X, name, keep_draws=keep_draws) for name in (None, "multilabel"))
    frequencies = F.one_hot(classes.sample(3000, rng()), 3).float().mean(0)
    assert_close(frequencies, classes.mean, atol=0.04, rtol=0)
    assert_close(flags.sample(3000, rng()).mean(0), flags.mean, atol=0.04, rtol=0)


def test_samples_of_counts_are_counts():
    swag, poisson = collected(mlp(1)), lambda out: dist.Poisson(out.exp())
    found, state = run(swag, X, poisson, keep_draws=True, batch_size=4), torch.get_rng_state()
    sample = found.sample(3000, rng())
    assert torch.equal(sample, sample.round().abs()) and torch.equal(state, torch.get_rng_state())
    assert_close(sample.mean(0), found.mean, atol=0.1, rtol=0)
    with pytest.raises(SWAGError, match="keep_draws=True"):
        run(swag, X, poisson).sample()


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda swag: predict(swag, X, num_samples=10**12), "num_samples"),
        (lambda swag: Predictor(swag, num_samples=10**12), "num_samples"),
        (lambda swag: run(swag, X).sample(10**14), "n="),
    ],
)
def test_absurd_numbers_of_draws_are_refused_at_once(call, name):
    with pytest.raises(TooLargeError, match=name):
        call(collected(mlp()))


@pytest.mark.parametrize("likelihood", ["bernoulli", "multilabel", Bernoulli(), Bernoulli])
def test_multilabel(likelihood):
    swag, labels = collected(mlp()), rows(6, 3) > 0
    expected = dist.Bernoulli(plain_outputs(swag, 5, X).sigmoid().mean(0))
    found = run(swag, X, likelihood, targets=labels)
    assert_close(found.mean, expected.mean)
    assert_close(found.entropy, expected.entropy())
    assert_close(found.log_density, expected.log_prob(labels.float()))


def test_a_linear_regression_has_the_closed_form_predictive():
    swag, x = collected(nn.Linear(4, 1, bias=False)), X[:3]
    posterior = swag.posterior()
    spread = ((x @ posterior.covariance_matrix) * x).sum(-1)
    found = predict(swag, x, Gaussian(0.1), 1000, generator=rng(), antithetic=True)
    assert_close(found.mean[:, 0], x @ posterior.mean)
    assert_close(found.epistemic[:, 0], spread, rtol=0.2, atol=0)
    assert_close(found.aleatoric, torch.full((3, 1), 0.01))
    assert_close(found.interval()[1], found.mean + 1.959964 * found.variance.sqrt())


def test_regression_targets_never_broadcast_and_intervals_are_the_mixtures():
    swag, y = collected(mlp(1), step=0.3), rows(6, seed=1)
    each = dist.Normal(plain_outputs(swag, 5, X), 0.5)
    for targets in (y, y[:, None]):
        found = run(swag, X, Gaussian(0.5), targets=targets, keep_draws=True)
        assert_close(found.log_density, log_mean(each.log_prob(y[:, None])))
        assert_close(found.cdf(targets), each.cdf(y[:, None]).mean(0))
    for bound, probability in zip(found.interval(0.8), (0.1, 0.9), strict=True):
        assert_close(each.cdf(bound).mean(0), torch.full((6, 1), probability))
    entropy = stats.norm(0, found.variance.sqrt()).entropy()
    assert found.entropy.numpy() == pytest.approx(entropy, rel=1e-5)


@pytest.mark.parametrize("as_pair", [False, True])
@pytest.mark.parametrize(
    ("noise", "raw"),
    [
        ("scale", torch.exp),
        ("variance", lambda log_scale: (2 * log_scale).exp()),
        ("log_scale", lambda log_scale: log_scale),
        ("log_variance", lambda log_scale: 2 * log_scale),
        ("softplus_scale", lambda log_scale: log_scale.exp().expm1().log()),
        ("softplus_variance", lambda log_scale: (2 * log_scale).exp().expm1().log()),
    ],
)
def test_predicted_noise(noise, raw, as_pair):
    swag, y = collected(mlp(2)), rows(6, 1)
    mean, log_scale = plain_outputs(swag, 5, X).chunk(2, -1)
    join = tuple if as_pair else lambda parts: torch.stack(parts, -1)
    likelihood = Gaussian(noise, output=lambda out: join([out[:, 0], raw(out[:, 1])]))
    found = run(swag, X, likelihood, targets=y)
    expected = log_mean(dist.Normal(mean, log_scale.exp()).log_prob(y))
    assert_close(found.log_density.reshape(6, 1), expected)
    assert_close(found.aleatoric.reshape(6, 1), (2 * log_scale).exp().mean(0))


def test_unknown_noise_gives_no_error_bars():
    swag = collected(mlp(1))
    found = run(swag, X, "gaussian", targets=rows(6))
    assert_close(found.epistemic, plain_outputs(swag, 5, X).var(0, correction=0))
    for name in ("variance", "entropy", "nll", "mutual_information"):
        with pytest.raises(SWAGError, match="noise is unknown"):
            getattr(found, name)


def test_any_distribution_can_be_the_likelihood():
    swag = collected(mlp(1))
    rates = plain_outputs(swag, 5, X).exp()
    found = run(swag, X, lambda out: dist.Poisson(out.exp()), targets=Y)
    assert_close(found.variance, rates.mean(0) + rates.var(0, correction=0))
    assert_close(found.log_density, log_mean(dist.Poisson(rates).log_prob(Y[:, None])))


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda out: dist.Cauchy(out, 1.0),
        lambda out: dist.TransformedDistribution(dist.Normal(out, 1.0), dist.SigmoidTransform()),
    ],
)
def test_a_distribution_without_a_mean_still_scores(likelihood):
    swag, y = collected(mlp(1)), rows(6, 1).sigmoid()
    with pytest.warns(SWAGWarning, match="only log_density"):
        found = run(swag, X, likelihood, targets=y)
    assert_close(found.log_density, log_mean(likelihood(plain_outputs(swag, 5, X)).log_prob(y)))


@pytest.mark.parametrize(
    ("wrap", "output"),
    [
        (lambda out: {"hidden": -out, "logits": out}, None),
        (lambda out: (out, -out), None),
        (lambda out: {"a": -out, "b": out}, "b"),
        (lambda out: [-out, out], 1),
    ],
)
def test_dict_and_tuple_outputs(wrap, output):
    swag = returning(wrap)
    expected = plain_outputs(swag, 5, X, make=mlp).softmax(-1).mean(0)
    assert_close(run(swag, X, Categorical(output=output)).mean, expected)


def test_input_gradients_are_those_of_the_average():
    net = nn.Linear(4, 1, bias=False)
    swag, x = collected(net), X.clone().requires_grad_()
    run(swag, x, "gaussian", differentiable=True).mean.sum().backward()
    assert_close(x.grad, plain_outputs(swag, 5, torch.eye(4)).mean(0).T.expand(6, 4))
    assert net.weight.grad is None


def test_earlier_draws_are_not_held():
    outputs, alive = [], []

    def record(output):
        outputs.append(weakref.ref(output))
        alive.append(sum(reference() is not None for reference in outputs))
        return output

    predict(returning(record), X, Gaussian(1.0), num_samples=50)
    assert len(alive) == 50 and max(alive) <= 3


def test_threads_and_inference_mode_get_the_same_result():
    net = mlp()
    swag = collected(net)
    before = fingerprint(net)
    with torch.inference_mode():
        expected = run(swag, X).mean
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: run(swag, X).mean, range(8)):
            assert torch.equal(found, expected)
    assert fingerprint(net) == before


def test_members_of_a_mixture_weigh_the_same_however_draws_divide():
    members = [collected(mlp()), collected(nn.Linear(4, 3))]
    generator = rng()
    parts = [
        predict(m, X, num_samples=n, generator=generator)
        for m, n in zip(members, (3, 2), strict=True)
    ]
    found = run(MultiSWAG(members), X, targets=Y)
    assert_close(found.mean, (parts[0].mean + parts[1].mean) / 2)
    between = (parts[0].mean - parts[1].mean).square() / 4
    assert_close(found.epistemic, (parts[0].epistemic + parts[1].epistemic) / 2 + between)
    assert_close(found.log_density, found.mean[range(6), Y].log())
    with pytest.raises(SWAGError, match="different architectures"):
        MultiSWAG(members).posterior()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: predict(mlp(), X), "Expected a SWAG collector"),
        (lambda: predict(collected(mlp()), X, num_samples=0), "num_samples"),
        (lambda: run(collected(mlp()), X, "normal"), "likelihood must be"),
        (lambda: run(collected(mlp()), X, lambda out: out), "must return a torch"),
        (lambda: run(collected(mlp(1)), X), "bernoulli"),
        (lambda: run(collected(mlp(1)), X, "bernoulli", targets=Y), "out of range"),
        (lambda: run(collected(mlp()), X, Gaussian([1, 2])), "2 noise scales"),
        (lambda: run(collected(mlp()), X).interval(), "for regression"),
        (lambda: run(collected(mlp()), X, Gaussian(1)).interval(95), "level"),
        (lambda: run(collected(mlp()), X).nll, "no targets"),
        (lambda: run(collected(mlp()), X).draws, "keep_draws"),
        (lambda: run(returning(lambda out: {"a": out, "b": out}), X), "Say which"),
        (lambda: Gaussian(-1.0), "noise"),
    ],
)
def test_bad_requests(call, message):
    with pytest.raises(SWAGError, match=message):
        call()


def test_nan_inputs_are_reported():
    with pytest.raises(DivergenceError, match="Check the inputs"):
        run(collected(mlp()), X * torch.nan)


def test_classes_in_the_middle_dimension_are_pointed_out():
    swag, x, labels = collected(nn.Conv1d(2, 3, 1)), rows(4, 2, 7), torch.zeros(4, 7).long()
    with pytest.raises(SWAGError, match=r"Categorical\(dim=1\)"):
        _ = run(swag, (x, labels)).nll
    expected = -plain_outputs(swag, 5, x).softmax(2).mean(0)[:, 0].log().mean()
    assert run(swag, (x, labels), Categorical(dim=1)).nll == pytest.approx(expected.item())
