"""Each network example, from its command line to its figure, on easy data made here."""

import gzip
import struct
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from examples import adversarial_robustness, finetune_resnet, segmentation
from examples.scoring import scored_rows
from pyro_swag import metrics


@pytest.fixture(scope="module")
def idx_folder(tmp_path_factory):
    """Fashion-MNIST's files, where each class is a noisy square with stripes of its own."""
    folder, random = tmp_path_factory.mktemp("idx"), np.random.default_rng(0)
    patterns = np.zeros((10, 28, 28))
    patterns[:, 4:24, 4:24] = random.choice([70, 210], (10, 1, 20))
    for split, count in (("train", 400), ("t10k", 100)):
        labels = np.arange(count, dtype=np.uint8) % 10
        images = (patterns[labels] * random.uniform(0.8, 1.2, (count, 28, 28))).astype(np.uint8)
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            path = folder / f"{split}-{name}-ubyte.gz"
            path.write_bytes(gzip.compress(header + array.tobytes(), compresslevel=1))
    return folder


def run(example, tmp_path, options, *paths):
    figure = tmp_path / "figure.png"
    results = example.main([*options.split(), *map(str, paths), "--figure", str(figure)])
    assert figure.read_bytes().startswith(b"\x89PNG")
    return results


def assert_learnt(prediction, accuracy):
    assert metrics.accuracy(*scored_rows(prediction)) > accuracy
    assert prediction.epistemic.max() > 0


def test_attacks_through_the_model_average_defeat_it(idx_folder, tmp_path):
    options = "--epochs 8 --draws 2 --levels 0 100 --steps 3 --data"
    results = run(adversarial_robustness, tmp_path, options, idx_folder)
    for method in ("FGSM", "PGD"):
        clean, attacked = results["SWAG", method]["accuracy"]
        assert clean > 0.9 and attacked < 0.3


def test_composed_scenes_show_unlabelled_items_only_at_test_time(idx_folder):
    splits = segmentation.fashion_scenes(idx_folder, (40, 40, 40), size=48)
    unlabelled = [bool((split.tensors[1] == segmentation.UNLABELLED).any()) for split in splits]
    assert unlabelled == [False, False, True]
    images, masks = splits[0].tensors
    assert torch.equal(images[:, 0] > 0.15, masks > 0)


def test_segmenting_a_folder_is_least_sure_where_it_errs(tmp_path):
    random = np.random.default_rng(0)
    for part in ("images", "masks"):
        (tmp_path / part).mkdir()
    for number in range(60):
        mask, (top, left) = np.zeros((16, 16), np.uint8), random.integers(8, size=2)
        mask[top : top + 8, left : left + 8] = 1
        pixels = random.normal(80 + 90 * mask, 45).clip(0, 255).astype(np.uint8)
        mask[0, 0] = 255 * (number % 2)
        Image.fromarray(pixels).save(tmp_path / "images" / f"{number}.png")
        Image.fromarray(mask).save(tmp_path / "masks" / f"{number}.png")
    options = "--size 16 --epochs 10 --draws 3 --scenes"
    swag = run(segmentation, tmp_path, options, tmp_path)["SWAG"]
    assert_learnt(swag, 0.9)
    wrong = (swag.mean.argmax(1) != swag.targets) & swag.scored
    assert swag.entropy.shape == (9, 16, 16)
    assert swag.entropy[wrong].mean() > 2 * swag.entropy[~wrong].mean()


def test_a_resnet_is_fine_tuned_on_an_image_folder(tmp_path, monkeypatch):
    timm = pytest.importorskip("timm")
    tiny = partial(timm.models.ResNet, timm.models.resnet.BasicBlock, [1] * 4, channels=[8] * 4)
    monkeypatch.setattr(timm, "create_model", lambda _, pretrained, **options: tiny(**options))
    random = np.random.default_rng(0)
    for split, count in (("train", 30), ("test", 10)):
        for name, colour in (("red", [200, 60, 60]), ("blue", [60, 60, 200])):
            (tmp_path / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = random.normal(colour, 15, (20, 24, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(tmp_path / split / name / f"{number}.jpg")
    predictions = run(
        finetune_resnet, tmp_path, "--size 32 --epochs 16 --lr 0.01 --draws 3 --data", tmp_path
    )
    assert_learnt(predictions["SWAG"], 0.9)


def test_lora_adapters_learn_to_classify_texts(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("peft")
    from examples import lora_text_classifier

    topics = {"fruit": ["fig", "pear", "plum", "lime"], "tools": ["saw", "axe", "awl", "file"]}
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *topics["fruit"], *topics["tools"]]
    model, data, random = tmp_path / "model", tmp_path / "data", np.random.default_rng(0)
    transformers.BertTokenizer(vocab={w: n for n, w in enumerate(words)}).save_pretrained(model)
    config = transformers.DistilBertConfig(
        vocab_size=len(words), dim=16, hidden_dim=16, n_layers=1, n_heads=2, initializer_range=0.2
    )
    transformers.DistilBertModel(config).save_pretrained(model)
    data.mkdir()
    for (name, vocabulary), separator in zip(topics.items(), ["\n", "\n%\n"], strict=True):
        texts = [" ".join(random.choice(vocabulary, random.integers(4, 7))) for _ in range(70)]
        (data / name).write_text(separator.join(texts))
    options = "--train 64 --validation 16 --test 30 --epochs 4 --lr 0.01 --draws 2 --model"
    predictions = run(lora_text_classifier, tmp_path, options, model, "--data", data)
    assert_learnt(predictions["SWAG"], 0.9)
