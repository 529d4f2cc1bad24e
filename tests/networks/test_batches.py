import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from pyro_swag import (
    SWAG,
    FastPredictive,
    Predictor,
    SWAGError,
    SWAGWarning,
    compare,
    lift,
    predict,
)
from tests.core.scenarios import rng
from tests.networks.scenarios import Masked, Tokens, collected, mlp, plain_outputs, rows

X, Y = rows(7, 4), torch.arange(7) % 3
MASK = rows(7, 4, seed=1) > 0
DATASET = TensorDataset(X, Y)


def run(swag, inputs, *args, **options):
    return predict(swag, inputs, *args, num_samples=4, generator=rng(), **options)


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        (X, {"targets": Y}),
        (X, {"targets": Y.int()[:, None], "batch_size": 3}),
        (X.double().numpy()[::-1].copy()[::-1], {"targets": Y.numpy()}),
        (pd.DataFrame(X.numpy()), {"targets": pd.Series(Y.numpy())}),
        ([pd.DataFrame(X.numpy()), pd.Series(Y.numpy())], {}),
        ((X, Y), {}),
        ([X, Y], {}),
        (list(X.split(4)), {"targets": Y.tolist()}),
        (DataLoader(DATASET, batch_size=3), {}),
        ({"input": X, "label": Y, "name": np.array(list("abcdefg"))}, {}),
        ([{"image": X, "label": Y}], {}),
        ([(Y, "notes", X)], {"unpack": lambda batch: (batch[2], batch[0])}),
    ],
)
def test_every_form_of_the_same_rows_gives_the_same_result(inputs, options):
    swag = collected(mlp())
    expected = plain_outputs(swag, 4, X).softmax(-1).mean(0)
    prediction = run(swag, inputs, **options)
    assert_close(prediction.mean, expected)
    assert_close(prediction.log_density, expected[range(7), Y].log())


@pytest.mark.parametrize(
    "batch",
    [
        (X, MASK, Y),
        [X, MASK, Y],
        ((X, MASK), Y),
        {"mask": MASK, "x": X, "labels": Y},
        ({"x": X, "mask": MASK}, Y),
    ],
)
def test_two_inputs_serve_refreshing_predicting_and_tuning(batch):
    swag = collected(Masked())
    plain = collected(swag.weights.network.body)
    plain.collection = swag.collection
    expected = run(plain, (X * MASK, Y), bn_data=X * MASK)
    for inputs in (batch, [batch]):
        assert_close(run(swag, inputs, bn_data=inputs).log_density, expected.log_density)
    assert_close(run(swag, (X, MASK), bn_data=(X, MASK)).mean, expected.mean)
    tuned = swag.tune([batch], num_samples=2, bn_data=[batch], generator=rng(), scales=False)
    assert tuned == plain.tune(
        (X * MASK, Y), num_samples=2, bn_data=X * MASK, generator=rng(), scales=False
    )


def test_an_optional_mask_is_never_confused_with_token_labels():
    swag = collected(Tokens())
    tokens, labels = torch.randint(5, (2, 3, 4), generator=rng())
    mask = (tokens > 1).long()
    masked = plain_outputs(swag, 4, tokens, mask).softmax(-1).mean(0)
    assert_close(run(swag, [(tokens, mask.bool())]).mean, masked)
    assert run(swag, [(tokens, labels)]).nll == run(swag, tokens, targets=labels).nll
    with pytest.raises(SWAGError, match="targets or forward.*'attention_mask'"):
        run(swag, (tokens, mask))  # These could as well be labels of two classes.
    swag.weights.batches("validation", (tokens, mask, labels), labelled=True)  # As tune() does.
    assert_close(run(swag, (tokens, mask)).mean, masked)


def test_an_item_that_could_be_an_optional_input_is_never_guessed():
    class Shifted(nn.Linear):
        def forward(self, x, offset=None):
            return super().forward(x if offset is None else x + offset[:, None])

    class Flagged(nn.Linear):
        def forward(self, x, features=False):
            return x if features else super().forward(x)

    swag, flagged = collected(Shifted(4, 3)), collected(Flagged(4, 3))
    assert run(flagged, [(X, Y)]).nll == run(flagged, X, targets=Y).nll
    for inputs in ((X, Y), [(X, Y)]):
        with pytest.raises(SWAGError, match="targets or forward.*'offset'"):
            run(swag, inputs)
    as_input = run(swag, [(X, Y)], unpack=lambda batch: (batch, None))
    assert_close(as_input.mean, run(swag, X + Y[:, None]).mean)
    assert run(swag, [(X, Y)], unpack=tuple).nll == run(swag, X, targets=Y).nll
    swag.weights.batches("validation", (X, Y), labelled=True)  # As tune() reads them.
    assert run(swag, [(X, Y)]).nll == run(swag, X, targets=Y).nll


def test_token_batches_of_different_lengths_are_padded():
    swag = collected(Tokens())
    short, long = (torch.randint(5, (2, length), generator=rng()) for length in (3, 5))
    parts = [run(swag, tokens, targets=4 - tokens) for tokens in (short, long)]
    assert_close(run(swag, [short, long]).mean[2:], parts[1].mean)
    joined = run(swag, [{"input_ids": tokens, "labels": 4 - tokens} for tokens in (short, long)])
    assert_close(joined.mean[:2, :3], parts[0].mean)
    assert joined.mean[:2, 3:].isnan().all()
    assert joined.nll == pytest.approx((6 * parts[0].nll + 10 * parts[1].nll) / 16)


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize(("outputs", "likelihood"), [(3, "categorical"), (1, "bernoulli")])
def test_one_row_batches_of_a_network_that_squeezes(batch_size, outputs, likelihood):
    net = mlp(outputs)
    net.register_forward_hook(lambda module, inputs, output: output.squeeze())
    swag = collected(net)
    whole, split = (
        run(swag, X, likelihood, targets=Y % 2, batch_size=size) for size in (None, batch_size)
    )
    assert_close(split.mean, whole.mean)
    assert_close(split.log_density, whole.log_density)


def test_a_forward_that_takes_the_dict_itself():
    class Named(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["features"])

    swag = collected(Named(4, 3))
    expected = plain_outputs(swag, 4, {"features": X}).softmax(-1).mean(0)
    assert_close(run(swag, {"features": X, "label": Y}).mean, expected)


def test_a_shuffled_loader_is_read_once_or_refused(monkeypatch):
    swag, shuffled = collected(mlp()), DataLoader(DATASET, batch_size=3, shuffle=True)
    expected = run(swag, (X, Y)).log_density
    assert_close(run(swag, shuffled).log_density.sort().values, expected.sort().values)
    with pytest.raises(SWAGError, match="would not line up"):
        run(swag, shuffled, targets=Y)
    monkeypatch.setattr("pyro_swag.networks.batches.CACHE_BYTES", 50)
    assert_close(run(swag, DataLoader(DATASET, batch_size=3)).log_density, expected)
    with pytest.raises(SWAGError, match="Turn off shuffling"):
        run(swag, shuffled)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([], {}, "empty"),
        (X[:0], {}, "empty"),
        (DataLoader([]), {}, "empty"),
        (iter([X]), {}, "one-shot"),
        (DATASET, {}, "DataLoader"),
        ([(X, X, Y)], {}, "unpack="),
        (X, {"targets": Y[:5]}, "do not match"),
        (X[:5], {"targets": Y}, "2 more targets"),
        (X, {"targets": Y + 1}, "Label 3 is out of range"),
        (X, {"batch_size": 0}, "batch_size"),
    ],
)
def test_bad_batches(inputs, options, message):
    with pytest.raises(SWAGError, match=message):
        run(collected(mlp()), inputs, **options)


def test_labels_of_unseen_classes_fail_only_when_scored():
    swag = collected(mlp())
    prediction = run(swag, [(X, Y + 5)])
    assert_close(prediction.entropy, run(swag, X).entropy)
    with pytest.raises(SWAGError, match="Label 5 is out of range"):
        _ = prediction.nll


def test_a_loader_that_refills_one_buffer():
    class Refilling:
        def __iter__(self):
            x, y = X[:3].clone(), Y[:3].clone()
            yield x, y
            yield x.copy_(X[3:6]), y.copy_(Y[:3].flip(0))

    swag = collected(mlp())
    expected = run(swag, (X[:6], torch.cat([Y[:3], Y[:3].flip(0)])))
    assert_close(run(swag, Refilling()).log_density, expected.log_density)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 3, "drop_last": True}, "drops its last 1"),
        ({"batch_size": 3, "sampler": WeightedRandomSampler(range(1, 8), 7)}, "repeats rows"),
        ({"batch_size": 3, "sampler": DistributedSampler(DATASET, 2, 0)}, "drops rows"),
    ],
)
def test_samplers_that_change_the_rows_are_noticed(options, message):
    swag, loader = collected(mlp()), DataLoader(DATASET, **options)
    for call in (
        lambda: run(swag, loader),
        lambda: swag.tune(loader, num_samples=2, scales=False),
        lambda: compare([swag], loader, num_samples=2),
    ):
        with pytest.warns(SWAGWarning, match=message):
            call()


@pytest.mark.parametrize(
    "options",
    [
        {"batch_sampler": [[4, 5, 6], [0, 1, 2, 3]]},
        {"batch_size": 2, "sampler": [5, 1, 3]},
        {"batch_size": 3, "sampler": DistributedSampler(DATASET, 1, 0)},
        {"batch_size": None, "sampler": BatchSampler(RandomSampler(X), 3, False)},
    ],
)
def test_separate_targets_are_refused_for_any_reordering(options):
    with pytest.raises(SWAGError, match="would not line up"):
        run(collected(mlp()), DataLoader(TensorDataset(X), **options), targets=Y)


def test_dummy_columns_and_categorical_targets():
    table = pd.get_dummies(
        pd.DataFrame({"size": X[:, 0].double().numpy(), "kind": list("abcabca")})
    )
    names, swag = pd.Series(list("uvwuvwu"), dtype="category"), collected(mlp())
    expected = run(swag, (torch.cat([X[:, :1], torch.eye(3)[Y]], 1), Y)).log_density
    for targets in (names, names.cat.codes):
        assert_close(run(swag, table, targets=targets).log_density, expected)
        assert_close(run(swag, (table, targets)).log_density, expected)


def test_an_encoder_decoder_gets_its_labels():
    transformers = pytest.importorskip("transformers")
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.BartConfig(vocab_size=20, d_model=16, **sizes)
    swa = collected(transformers.BartForConditionalGeneration(config)).variant("swa")
    tokens = torch.randint(3, 20, (2, 5), generator=rng())
    labels = tokens.index_fill(1, torch.tensor([4]), -100)
    expected = swa.swa_network()(input_ids=tokens, labels=labels).loss.item()
    for batch in ({"input_ids": tokens, "labels": labels}, ({"input_ids": tokens}, labels)):
        for options in ({}, {"scores_only": True, "batch_size": 1}):
            assert run(swa, batch, **options).nll == pytest.approx(expected, rel=1e-5)


def test_a_table_of_whole_numbers_is_features_unless_the_network_embeds_it():
    flags, swag, tokens = X > 0, collected(mlp()), collected(Tokens())
    table = pd.DataFrame(flags.long().numpy())
    for inputs in (table, flags.numpy()):
        assert_close(run(swag, (inputs, Y)).log_density, run(swag, (flags.float(), Y)).log_density)
    assert_close(run(tokens, table).mean, run(tokens, flags.long()).mean)


TABLE = pd.DataFrame(X.numpy(), columns=["age", "dose", "mass", "pulse"])
NAMES = pd.Series(np.array(["cat", "dog", "eel"])[Y], dtype="category", name="animal")


@pytest.fixture
def tuned_on_a_table():
    swag = collected(mlp())
    swag.tune((TABLE, NAMES), num_samples=2, scales=False)
    return swag


def test_columns_and_class_names_are_matched_by_name_in_files_too(tuned_on_a_table, tmp_path):
    swag, loaded = tuned_on_a_table, SWAG(mlp())
    loaded.load_state_dict(swag.state_dict())
    Predictor(swag, num_samples=4, generator=rng()).save(tmp_path / "predictor")
    expected, kept = run(swag, (X, Y)).log_density[Y > 0], NAMES != "cat"
    table, text = TABLE.iloc[:, [2, 0, 3, 1]][kept], NAMES[kept].astype(str)
    for posterior in (swag, loaded, Predictor.load(tmp_path / "predictor", mlp())):
        for inputs, options in [
            ((table, text.astype("category")), {}),
            ([{"input": table, "label": text}], {}),
            (table, {"targets": text, "batch_size": 3}),
            ([(text.astype("category"), table)], {"unpack": lambda batch: batch[::-1]}),
        ]:
            assert_close(run(posterior, inputs, **options).log_density, expected)
    model, guide = lift(swag.variant("swa"))
    found = FastPredictive(model, guide=guide, num_samples=1, return_sites=["_RETURN"])(table)
    assert_close(found["_RETURN"][0].softmax(-1), run(swag.variant("swa"), X).mean[Y > 0])


@pytest.mark.parametrize(
    ("inputs", "targets", "message"),
    [
        (TABLE.rename(columns={"mass": "weight"}), None, "lacks .*mass"),
        (TABLE.assign(dose=TABLE.dose.where(TABLE.index != 2)), None, "empty cells .*'dose'"),
        (TABLE, NAMES.cat.rename_categories({"eel": "fox"}), "no categories .*fox"),
        (TABLE[::-1], NAMES, "different indexes"),
        ((TABLE[::-1], NAMES), None, "different indexes"),
    ],
)
def test_tables_that_do_not_match_are_refused(tuned_on_a_table, inputs, targets, message):
    with pytest.raises(SWAGError, match=message):
        run(tuned_on_a_table, inputs, targets=targets)
