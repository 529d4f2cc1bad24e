import gzip
import io
import pickle
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torchvision.datasets import cifar

from benchmarks.deep import drift, training
from benchmarks.deep.__main__ import main
from benchmarks.deep.datasets import load_data
from benchmarks.deep.experiment import Experiment
from benchmarks.deep.settings import BUDGETS, RECIPES, Budget
from benchmarks.deep.shift import corrupted

TINY = Budget(2, 1, 10, 4, 20, 10)


def striped(count, classes, *shape):
    """Made-up images, whose label is the place of a bright stripe."""
    labels = np.arange(count) % classes
    pixels = np.random.default_rng(count).integers(60, size=(count, *shape), dtype=np.uint8)
    for image, label in zip(pixels, labels, strict=True):
        image[3 * (label % 10) :][:3] += 190
    return pixels, labels


def shortened(name, **changes):
    short = {"epochs": 2, "swa_start": 1, "fork": 1, "decay": (1, 2), "snapshots_per_epoch": 2}
    return replace(RECIPES[name], **{**short, "rank": 2, **changes})


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(step, name, recipe, *seeds):
        monkeypatch.setitem(RECIPES, name, recipe)
        monkeypatch.setitem(BUDGETS, name, TINY)
        main([step, name, "--data", str(tmp_path), "--output", str(tmp_path), "--seeds", *seeds])
        return capsys.readouterr().out

    return run


@pytest.fixture
def cifar_files(tmp_path, monkeypatch):
    """CIFAR-10, CIFAR-100 and CIFAR-10.1 in their real formats, but not with their checksums."""
    monkeypatch.setattr(cifar, "check_integrity", lambda path, md5: True)
    for source, classes, rows in ((cifar.CIFAR10, 10, 10), (cifar.CIFAR100, 100, 100)):
        folder = tmp_path / source.base_folder
        folder.mkdir()
        pixels, labels = striped(rows, classes, 32, 32, 3)
        key = "labels" if classes == 10 else "fine_labels"
        batch = {"data": pixels.transpose(0, 3, 1, 2).reshape(rows, -1), key: labels.tolist()}
        for name, _ in source.train_list + source.test_list:
            (folder / name).write_bytes(pickle.dumps(batch))
        names = {source.meta["key"]: list(map(str, range(classes)))}
        (folder / source.meta["filename"]).write_bytes(pickle.dumps(names))
    for part, array in zip(("data", "labels"), striped(3, 10, 32, 32, 3), strict=True):
        np.save(tmp_path / f"cifar10.1_v6_{part}.npy", array)


def assert_stripes_match_labels(images):
    brightness = images.pixels.float().mean((1, 3))
    assert torch.equal(brightness.argmax(1) // 3, images.labels % 10)


def test_every_method_learns_from_idx_files_and_later_steps_reuse_the_runs(
    tmp_path, run, monkeypatch
):
    pytest.importorskip("laplace")
    for split, count in (("train", 100), ("t10k", 20)):
        for part, array in zip(("images", "labels"), striped(count, 4, 28, 28), strict=True):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            path = tmp_path / f"{split}-{part}-idx{array.ndim}-ubyte.gz"
            path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))
    recipe = shortened("fashion", batch_size=15)
    assert "| SWAG, tuned | 100.00" in run("calibration", "fashion", recipe, "0")
    results = pd.read_csv(tmp_path / "fashion-calibration.csv")
    assert len(results) == 14 and results.accuracy.min() > 0.7

    for name, value in {"SHORT_RUNS": [(60, 0.01)], "WARM_UP": 0, "EVERY": 1, "DRAWS": 2}.items():
        monkeypatch.setattr(drift, name, value)
    *_, falling, first, _, later, _, _, _ = run("drift", "fashion", recipe, "0").split("|")
    assert falling == " 1 of 1 " and float(later) < float(first)

    monkeypatch.setattr(training, "Training", lambda *_: pytest.fail("trained again"))
    run("shift", "fashion", recipe, "0")
    shifted = pd.read_csv(tmp_path / "fashion-shift.csv").query("method == 'SGD'")
    assert shifted.nll.iloc[-1] > 2 * shifted.nll.iloc[0]
    lines = run("shortcuts", "fashion", recipe, "0").splitlines()
    assert lines[4].startswith("| Predictor") and lines[4].endswith("| 0.00000 |")
    assert "Seed 0" in run("diagnose", "fashion", recipe, "0")


def test_unseen_classes_are_kept_out_of_training(tmp_path, run, cifar_files):
    pytest.importorskip("laplace")
    data = load_data("cifar10", tmp_path, tmp_path, seen_classes=5)
    assert (len(data.train), len(data.validation), len(data.test)) == (23, 2, 10)
    assert data.train.labels.max() == 4 and data.test.labels.max() == 9
    assert "MultiSWAG" in run("unseen", "cifar5", shortened("cifar5", batch_size=6), "0", "1")
    assert pd.read_csv(tmp_path / "cifar5-unseen.csv").query("method == 'SGD'").auroc.min() > 0.6
    assert (tmp_path / "deep-cifar5-unseen.png").exists()


# The validation rows are training rows here, so they rightly ask for no width.
@pytest.mark.filterwarnings("ignore:The validation data are predicted as well")
def test_the_rate_is_chosen_on_validation_rows_and_only_the_first_seed_tries_all(
    tmp_path, cifar_files
):
    data = load_data("cifar10", tmp_path, tmp_path)
    data = replace(data, validation=data.train[:10], tests={})
    # The first rate is too low to learn anything in the epochs after the fork.
    rates = {"lr": 1e-7, "swa_lrs": (1e-7, 0.01), "swa_decay": (0.99, 1), "augment": False}
    recipe = shortened("cifar100", batch_size=9, epochs=3, **rates)
    experiment = Experiment(
        "rates", recipe, replace(TINY, batchnorm_rows=20), data, [0, 1], tmp_path
    )
    assert experiment.rate("SWA") == experiment.rate("SWAG") == 0.01
    assert experiment.run(1).swag.num_snapshots == 4
    assert [len(list(experiment.folder.glob(f"seed{s}/swag-*"))) for s in (0, 1)] == [2, 1]


def test_the_posters_loaders_and_network(tmp_path, cifar_files):
    ten, hundred = (load_data(name, tmp_path, tmp_path) for name in ("cifar10", "cifar100"))
    for images in (ten.train, *ten.tests.values(), hundred.train, hundred.test):
        assert_stripes_match_labels(images)
    assert list(ten.tests) == ["cifar10", "cifar10.1"] and hundred.classes == 100

    data, recipe = replace(ten, train=ten.train[:4]), shortened("poster-cifar10", batch_size=2)
    experiment = Experiment("poster", recipe, TINY, data, [0], tmp_path)
    prediction = experiment.prediction("SWAG", (0,), "cifar10.1", data.tests["cifar10.1"])
    assert prediction.mean.shape == (3, 10) and prediction.epistemic.min() > 0


def test_jpeg_classes_are_numbered_by_name(tmp_path):
    with zipfile.ZipFile(tmp_path / "cifar10-jpeg.zip", "w") as archive:
        for split in ("train", "test"):
            for number, (image, label) in enumerate(zip(*striped(12, 3, 32, 32, 3), strict=True)):
                Image.fromarray(image).save(content := io.BytesIO(), "JPEG")
                archive.writestr(f"{split}/{'abc'[label]}/{99 - number}.jpg", content.getvalue())
    data = load_data("cifar10", tmp_path, tmp_path)
    assert_stripes_match_labels(data.train)
    assert len(data.test) == 12


def test_augmentation_only_shifts_and_mirrors():
    image = torch.zeros(1, 1, 12, 12)
    image[..., 5, 2] = 1
    places = training.augmented(image.expand(300, 1, 12, 12), margin=1).nonzero()
    expected = {(row, column) for row in (4, 5, 6) for column in (1, 2, 3, 8, 9, 10)}
    assert len(places) == 300 and set(map(tuple, places[:, 2:].tolist())) == expected


def test_corruptions_have_their_stated_size():
    grey = torch.full((20, 1, 28, 28), 128, dtype=torch.uint8)
    assert corrupted(grey, "noise", 0.1).float().std().item() == pytest.approx(25.5, rel=0.03)
    line = torch.zeros_like(grey)
    line[..., 14] = 255
    profile = corrupted(line, "blur", 2.0)[0, 0, 0] / 255
    assert (profile @ (torch.arange(28.0) - 14).square()).item() == pytest.approx(4, rel=0.1)
    assert torch.equal(corrupted(line, "rotation", 90.0), line.rot90(1, (2, 3)))
