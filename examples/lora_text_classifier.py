"""SWAG over LoRA adapters: classify texts with a pretrained encoder and Hugging Face's Trainer.

    python -m examples.lora_text_classifier --data DIR --classes NAME NAME ...

DIR holds one file for each class, with a text on each line, or texts between lines of "%" as in
the files of the `fortune` program. Without it, 20 Newsgroups is downloaded. Needs the
"huggingface" extra. The default encoder is four times quicker than DistilBERT, for which pass
--model distilbert/distilbert-base-uncased.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from examples.scoring import evaluate, plot_calibration, save_figure
from pyro_swag.core.errors import import_extra
from pyro_swag.integrations.huggingface import SWAGCallback

peft = import_extra("peft", "huggingface")
transformers = import_extra("transformers", "huggingface")

# The query and value projections, by their names in BERT, DistilBERT and most decoders.
ADAPTED_LAYERS = ["query", "value", "q_lin", "v_lin", "q_proj", "v_proj"]
NEWSGROUPS = ["comp.graphics", "rec.autos", "sci.space", "talk.politics.misc"]


def read_classes(folder, names):
    """A list of texts for each class."""
    if folder is None:
        from sklearn.datasets import fetch_20newsgroups

        remove = ("headers", "footers", "quotes")
        return [
            fetch_20newsgroups(subset="all", categories=[name], remove=remove).data
            for name in names or NEWSGROUPS
        ]
    paths = [folder / name for name in names] if names else sorted(folder.iterdir())
    contents = [path.read_text(encoding="utf-8", errors="replace") for path in paths]
    return [text.split("\n%\n" if "\n%\n" in text else "\n") for text in contents]


def labelled_texts(classes):
    """Shuffled (text, label) pairs, as many of each class. No text can land in two splits."""
    labels = {" ".join(text.split()): n for n, texts in enumerate(classes) for text in texts}
    distinct = [[t for t, label in labels.items() if t and label == n] for n in range(len(classes))]
    fewest = min(map(len, distinct))
    pairs = [
        (texts[row], label)
        for label, texts in enumerate(distinct)
        for row in torch.randperm(len(texts))[:fewest]
    ]
    return [pairs[row] for row in torch.randperm(len(pairs))]


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a folder with one text file for each class")
    parser.add_argument("--classes", nargs="+", help="which files to use; by default, all")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--tokens", type=int, default=24, help="longer texts are cut")
    parser.add_argument("--train", type=int, default=240, help="texts")
    parser.add_argument("--validation", type=int, default=100, help="texts")
    parser.add_argument("--test", type=int, default=300, help="texts")
    parser.add_argument("--epochs", type=int, default=4, help="the second half is collected")
    parser.add_argument("--lr", type=float, default=2e-3, help="the rate while collecting")
    parser.add_argument("--restarts", type=int, default=3)
    parser.add_argument("--draws", type=int, default=8)
    parser.add_argument("--figure", type=Path, default=Path("output/lora_text_classifier.png"))
    return parser.parse_args(argv)


def main(argv=None):
    args = parse(argv)
    torch.manual_seed(0)
    classes = read_classes(args.data, args.classes)
    pairs, sizes = labelled_texts(classes), [args.train, args.validation, args.test]
    if len(pairs) < sum(sizes):
        raise SystemExit(
            f"There are {len(pairs)} texts once the classes are balanced, and {sum(sizes)} were "
            "asked for. Lower --train, --validation or --test."
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    rows = (
        {**tokenizer(text, truncation=True, max_length=args.tokens), "labels": label}
        for text, label in pairs
    )
    train, validation, test = ([next(rows) for _ in range(size)] for size in sizes)
    collate = transformers.DataCollatorWithPadding(tokenizer)

    encoder = transformers.AutoModelForSequenceClassification.from_pretrained(
        args.model, num_labels=len(classes)
    )
    adapters = peft.LoraConfig(task_type="SEQ_CLS", r=8, target_modules=ADAPTED_LAYERS)
    # Only the adapters and the head require grad, so only they are collected.
    callback = SWAGCallback(start=args.epochs / 2, lr=args.lr, every=5, save_fixed=False)
    with tempfile.TemporaryDirectory() as output_dir:
        options = transformers.TrainingArguments(
            output_dir,
            num_train_epochs=args.epochs,
            per_device_train_batch_size=8,
            learning_rate=2 * args.lr,
            save_strategy="no",
            report_to="none",
            use_cpu=True,
        )
        model = peft.get_peft_model(encoder, adapters)
        transformers.Trainer(model, options, collate, train, callbacks=[callback]).train()

    def loss(outputs, labels):
        return torch.nn.functional.cross_entropy(outputs.logits, labels)

    batches = DataLoader(train, 8, shuffle=True, collate_fn=collate)
    swag = callback.swag.explore(batches, loss, args.epochs, restarts=args.restarts)
    print(swag)

    validation, test = (DataLoader(part, 50, collate_fn=collate) for part in (validation, test))
    predictions = evaluate(swag, validation, test, args.draws)
    save_figure(plot_calibration(predictions), args.figure)
    return predictions


if __name__ == "__main__":
    main()
