import copy
import pickle

import pytest
import torch
from torch import distributions as dist
from torch import nn
from torch.testing import assert_close

from pyro_swag import SWAG, MultiSWAG, Predictor, SWAGError, Tuning, fit_swag, lift, predict
from pyro_swag.baselines import MCDropout
from pyro_swag.core.errors import StateError
from pyro_swag.networks.likelihoods import Categorical, Gaussian
from tests.core.scenarios import rng
from tests.networks.scenarios import Masked, collected, fingerprint, mlp, normalised, rows
from tests.networks.test_architectures import CASES

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

X, Y, TRAINING = rows(6, 4), torch.arange(6) % 3, 2 + rows(9, 4, seed=1)


def both(posterior, inputs, likelihood=None, bn_data=None, **options):
    """A predictor's result, and that of running the same draws one by one."""
    predictor = Predictor(posterior, likelihood, 5, bn_data, rng())
    return predictor(inputs, **options), predict(
        posterior, inputs, likelihood, 5, bn_data, rng(), **options
    )


def assert_same(found, expected, names=("mean", "variance", "mutual_information")):
    for name in names:
        assert_close(getattr(found, name), getattr(expected, name))


@pytest.mark.parametrize("case", [case for case in CASES if case != "bfloat16"])
def test_every_architecture_is_served_as_predict_serves_it(case):
    make, x = CASES[case]
    swag = collected(net := make())
    before = fingerprint(net)
    assert_same(*both(swag, x))
    assert fingerprint(net) == before


@pytest.mark.parametrize("group_bytes", [1, 300, 10**6])
@pytest.mark.parametrize(
    ("make", "inputs", "likelihood", "targets"),
    [
        (normalised, X, None, Y),
        (lambda: nn.Conv1d(2, 3, 1), rows(6, 2, 2), Categorical(dim=1), Y.expand(2, 6).T),
        (lambda: nn.Conv2d(2, 3, 1), rows(6, 2, 1, 2), None, Y.expand(2, 6).T),
        (mlp, X, "multilabel", X[:, :3] > 0),
        (mlp, X, Gaussian([1, 2, 3]), X[:, :3]),
        (lambda: mlp(2), X, Gaussian("log_scale"), X[:, 0]),
        (lambda: mlp(1), X, lambda out: dist.Poisson(out.exp()), Y),
    ],
)
def test_groups_of_any_size(make, inputs, likelihood, targets, group_bytes, monkeypatch):
    monkeypatch.setattr("pyro_swag.predicting.predict.GROUP_BYTES", group_bytes)
    swag, options = collected(make()), {"targets": targets, "batch_size": 4}
    names = ("mean", "epistemic", "variance", "mutual_information", "log_density")
    assert_same(*both(swag, inputs, likelihood, TRAINING, **options), names)
    assert_same(*both(swag, inputs, likelihood, keep_draws=True, **options), (*names, "draws"))


def test_the_layers_before_the_collected_ones_run_once(monkeypatch):
    # They are wider than all the heads together.
    monkeypatch.setattr("pyro_swag.predicting.predict.GROUP_BYTES", 1)

    class Counted(nn.Linear):
        calls = []

        def forward(self, x):
            self.calls.append(x.tolist())  # This fails on a tensor that depends on the draw.
            return super().forward(x)

    net = nn.Sequential(nn.Linear(4, 200), nn.BatchNorm1d(200), Counted(200, 4), mlp())
    predictor = Predictor(collected(net, params="3"), bn_data=TRAINING)
    first = predictor(X).mean
    Counted.calls.clear()
    assert torch.equal(predictor(X).mean, first) and len(Counted.calls) == 1


def test_scripted_networks_inference_mode_and_bad_inputs():
    assert_same(*both(collected(torch.jit.script(mlp())), X))
    with torch.inference_mode():
        predictor = Predictor(collected(mlp()), num_samples=3)
        expected = predictor(X).mean
    with pytest.raises(RuntimeError, match="shapes"):
        predictor(rows(6, 5))
    assert torch.equal(predictor(X).mean, expected)
    x = X.clone().requires_grad_()
    predictor(x, differentiable=True).entropy.sum().backward()
    assert x.grad.abs().sum() > 0


def mixture():
    members = [collected(normalised()), collected(mlp(), params="2")]
    members[0].tuning = Tuning(temperature=3)
    return MultiSWAG(members)


def test_a_mixture_is_saved_and_loaded_without_data(tmp_path):
    found, expected = both(posterior := mixture(), X, bn_data=TRAINING)
    assert_same(found, expected)
    Predictor(posterior, None, 5, TRAINING, rng()).save(tmp_path / "p")
    fresh = [normalised(), mlp()]
    before = list(map(fingerprint, fresh))
    assert_same(Predictor.load(tmp_path / "p", fresh)(X), expected)
    assert list(map(fingerprint, fresh)) == before
    for nets, message in [(fresh[:1], "2 members"), (mlp(), "different architecture")]:
        with pytest.raises(StateError, match=message):
            Predictor.load(tmp_path / "p", nets)
    with pytest.raises(StateError, match="saved by Predictor"):
        SWAG(mlp()).load(tmp_path / "p")


def test_restarts_are_served_saved_exported_and_lifted(tmp_path):
    def make():
        return nn.Sequential(nn.Linear(4, 4).requires_grad_(False), normalised())

    batches = [(TRAINING, torch.arange(9) % 3)]
    swag = fit_swag(make(), batches, nn.CrossEntropyLoss(), 6, 0.1, restarts=2, progress=False)
    found, expected = both(swag, X, keep_draws=True)
    assert_same(found, expected, ("mean", "variance", "draws"))
    swag.tuning = Tuning(restart_share=1.0)
    restarts = predict(swag, X, keep_draws=True).draws
    assert len(restarts) == 2
    assert_close(found.draws[-2:], restarts)
    swag.tuning = Tuning()
    (predictor := Predictor(swag, None, 5, None, rng())).save(tmp_path / "p")
    assert_same(Predictor.load(tmp_path / "p", make())(X), expected)
    module = predictor.to_module()
    assert_close(module(X), (expected.mean, expected.variance))
    assert len({id(drawn[0].weight) for drawn in module.drawn}) == 1
    flats = lift(swag)[1].sample(40)["1.0.weight"]
    assert len(flats.unique(dim=0)) == 22  # Half of the draws are the two restarts.


def test_a_saved_predictor_keeps_its_likelihood_or_asks_for_it(tmp_path):
    swag, path = collected(net := mlp(2), params="2"), tmp_path / "p"
    predictor = Predictor(swag, Gaussian("log_scale"))
    predictor.save(path, save_fixed=False)
    assert_same(Predictor.load(path, copy.deepcopy(net))(X), predictor(X))
    predictor = Predictor(swag, doubled := Gaussian(1.0, output=lambda out: 2 * out))
    predictor.save(path)
    with pytest.raises(SWAGError, match="Pass the same likelihood"):
        Predictor.load(path, mlp(2))
    assert_same(Predictor.load(path, mlp(2), doubled)(X), predictor(X))
    assert_same(copy.deepcopy(predictor)(X), predictor(X))
    with pytest.raises(SWAGError, match="Pass the same likelihood"):
        pickle.loads(pickle.dumps(predictor))(X)


def test_a_predictor_cannot_be_tuned():
    with pytest.raises(SWAGError, match="draws are fixed"):
        Predictor(collected(mlp()), num_samples=2).tune((X, Y))


def test_what_cannot_leave_the_process_is_refused(tmp_path):
    dropout = Predictor(MCDropout(nn.Sequential(nn.Dropout(), mlp())), "categorical")
    for action in (dropout.to_module, lambda: dropout.save(tmp_path / "p")):
        with pytest.raises(SWAGError, match="MC dropout"):
            action()
    with pytest.raises(SWAGError, match="noise is unknown"):
        Predictor(collected(mlp()), "gaussian").to_module()


EXPORTS = {
    "mixture": (mixture, None, lambda n: (rows(n, 4),)),
    "regression": (lambda: collected(mlp(2)), Gaussian([1, 2]), lambda n: (rows(n, 4),)),
    "pixels": (lambda: collected(nn.Conv2d(2, 3, 1)), None, lambda n: (rows(n, 2, 3, 3),)),
    "two inputs": (lambda: collected(Masked()), "multilabel", lambda n: (rows(n, 4),) * 2),
    "custom": (
        lambda: collected(mlp()),
        lambda out: dist.Poisson(out.exp()),
        lambda n: (rows(n, 4),),
    ),
}


def exported(case):
    make, likelihood, inputs = EXPORTS[case]
    predictor = Predictor(make(), likelihood, 3, inputs(9))
    example, batch = tuple(x.clone() for x in inputs(4)), {0: torch.export.Dim("batch")}
    options = {"strict": False} if case == "custom" else {}  # Older torch defaults to True.
    shapes = (batch,) if len(example) == 1 else (batch, (batch,))
    return (
        predictor,
        inputs,
        torch.export.export(predictor.to_module(), example, dynamic_shapes=shapes, **options),
    )


@pytest.mark.parametrize("case", EXPORTS)
def test_the_module_exports_with_any_batch_size(case):
    predictor, inputs, program = exported(case)
    for count in (1, 7):
        expected = predictor(inputs(count))
        for module in (predictor.to_module(), program.module()):
            assert_close(module(*inputs(count)), (expected.mean, expected.variance))


@pytest.mark.parametrize("case", ["mixture", "regression"])
def test_onnx_runtime_gives_the_same_numbers(case, tmp_path):
    runtime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
    predictor, inputs, program = exported(case)
    torch.onnx.export(program, (), tmp_path / "p.onnx", dynamo=True, verbose=False)
    session = runtime.InferenceSession(tmp_path / "p.onnx", providers=["CPUExecutionProvider"])
    for count in (1, 7):
        found, expected = (
            session.run(None, {"x": inputs(count)[0].numpy()}),
            predictor(inputs(count)),
        )
        assert_close(list(map(torch.from_numpy, found)), [expected.mean, expected.variance])


def test_the_module_is_a_copy_that_holds_frozen_weights_once():
    net = mlp()
    module = Predictor(collected(net, params="2"), num_samples=4).to_module()
    assert sum(weight.numel() for weight in module.parameters()) == 30 + 4 * 21
    before = module(X)
    nn.init.zeros_(net[0].weight)
    assert_close(module(X), before)
