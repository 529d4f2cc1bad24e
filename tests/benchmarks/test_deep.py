import gzip
import io
import pickle
import zipfile
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import cifar

from benchmarks.deep import methods
from benchmarks.deep.__main__ import main
from benchmarks.deep.datasets import Images, augmented, load_data, shifted
from benchmarks.deep.settings import SETTINGS


def striped(count, classes, *shape):
    """Made-up images, whose label is the place of a bright stripe."""
    labels = np.arange(count) % classes
    pixels = np.random.default_rng(count).integers(60, size=(count, *shape), dtype=np.uint8)
    for image, label in zip(pixels, labels, strict=True):
        image[3 * (label % 10) :][:3] += 190
    return pixels, labels


def assert_stripes_match_labels(inputs, labels):
    assert torch.equal(inputs.mean((1, 3)).argmax(1) // 3, labels % 10)


def test_every_method_learns_the_seen_classes_and_a_second_run_trains_nothing(
    tmp_path, monkeypatch, capsys
):
    pytest.importorskip("laplace")
    pytest.importorskip("ivon")
    monkeypatch.setattr(methods, "NetworkSVI", partial(methods.NetworkSVI, epochs=2))
    for split, count in (("train", 120), ("t10k", 24)):
        for part, array in zip(("images", "labels"), striped(count, 4, 28, 28), strict=True):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            path = tmp_path / f"{split}-{part}-idx{array.ndim}-ubyte.gz"
            path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))
    small = {"rows": (60, 30, 24), "epochs": 8, "batch_size": 30, "seen_classes": 3, "draws": 6}
    setting = replace(SETTINGS["fashion-unseen"], **small)
    monkeypatch.setitem(SETTINGS, "fashion-unseen", setting)
    data = load_data(setting, tmp_path, tmp_path)
    assert data.train[1].max() == data.validation[1].max() == 2 and data.test[1].max() == 3
    assert not (data.train[0].flatten(1)[:, None] == data.validation[0].flatten(1)).all(2).any()

    arguments = [
        "fashion-unseen",
        "--data",
        str(tmp_path),
        "--output",
        str(tmp_path),
        "--seeds",
        "0",
    ]
    rows = main(arguments)
    assert len(rows) == 13 and "| Published SWAG | 1.000 |" in capsys.readouterr().out
    assert min(row["Accuracy"] for row in rows) > 0.9
    assert rows[0]["AUROC, entropy"] > 0.9 and "AUROC, mutual information" not in rows[0]
    monkeypatch.setattr(methods.Experiment, "loader", lambda _: pytest.fail("trained again"))
    assert main(arguments) == rows


def test_the_posters_loaders_and_network(tmp_path, monkeypatch):
    monkeypatch.setattr(cifar, "check_integrity", lambda path, md5: True)
    for source, classes in ((cifar.CIFAR10, 10), (cifar.CIFAR100, 100)):
        folder = tmp_path / source.base_folder
        folder.mkdir()
        pixels, labels = striped(100, classes, 32, 32, 3)
        key = "labels" if classes == 10 else "fine_labels"
        batch = {"data": pixels.transpose(0, 3, 1, 2).reshape(100, -1), key: labels.tolist()}
        for name, _ in source.train_list + source.test_list:
            (folder / name).write_bytes(pickle.dumps(batch))
        names = {source.meta["key"]: list(map(str, range(classes)))}
        (folder / source.meta["filename"]).write_bytes(pickle.dumps(names))
    for part, array in zip(("data", "labels"), striped(3, 10, 32, 32, 3), strict=True):
        np.save(tmp_path / f"cifar10.1_v6_{part}.npy", array)
    ten, hundred = (
        load_data(replace(SETTINGS[name], rows=(20, 5, 12)), tmp_path, tmp_path)
        for name in ("poster-cifar10", "poster-cifar100")
    )
    for rows in (ten.train, ten.test, ten.other_tests["CIFAR-10.1"], hundred.train, hundred.test):
        assert_stripes_match_labels(*rows)
    network = SETTINGS["poster-cifar100"].network(hundred.classes)
    assert network(hundred.test[0][:2]).shape == (2, 100)


def test_jpeg_classes_are_numbered_by_name(tmp_path):
    with zipfile.ZipFile(tmp_path / "cifar10-jpeg.zip", "w") as archive:
        for split in ("train", "test"):
            for number, (image, label) in enumerate(zip(*striped(12, 3, 32, 32, 3), strict=True)):
                Image.fromarray(image).save(content := io.BytesIO(), "JPEG")
                archive.writestr(f"{split}/{'abc'[label]}/{99 - number}.jpg", content.getvalue())
    data = load_data(replace(SETTINGS["cifar10"], rows=(10, 2, 12)), tmp_path, tmp_path)
    assert_stripes_match_labels(*data.train)
    assert len(data.test[1]) == 12


def test_augmentation_only_shifts_and_mirrors():
    image = torch.zeros(1, 1, 12, 12)
    image[..., 5, 2] = 1
    places = augmented(image.expand(300, 1, 12, 12), margin=1).nonzero()
    expected = {(row, column) for row in (4, 5, 6) for column in (1, 2, 3, 8, 9, 10)}
    assert len(places) == 300 and set(map(tuple, places[:, 2:].tolist())) == expected


def test_shifts_have_their_stated_size():
    pixels = torch.zeros(3, 1, 61, 61, dtype=torch.uint8)
    pixels[0], pixels[1:, ..., 30] = 128, 255
    noisy, blurred, turned = shifted(Images(pixels, torch.zeros(3))).pixels[:, 0].float()
    assert noisy.std().item() == pytest.approx(25.5, rel=0.04)
    assert (blurred[0] / 255 @ (torch.arange(61.0) - 30) ** 2).item() == pytest.approx(1, rel=0.1)
    assert abs(turned[10].argmax() - 30) == round(20 * np.tan(np.radians(20)))
