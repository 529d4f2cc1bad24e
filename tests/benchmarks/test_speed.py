"""The benchmark's arithmetic, and the memory targets, which need no clock."""

import sys

import pytest
import torch

from benchmarks.speed import __main__ as command
from benchmarks.speed import growth, memory, options, peers, training
from benchmarks.speed.allocations import allocated
from benchmarks.speed.rows import Row, table
from benchmarks.speed.subjects import cnn, wide


@pytest.mark.parametrize(
    ("row", "line"),
    [
        (Row("a", 0.03, 0.01, "b", at_most=6), "a | 30.0 ms | 10.0 ms, b | 3.00× | ≤ 6× | yes"),
        (Row("a", 3.0, 2.0, at_most=1.1), "a | 3.00 s | 2.00 s | 1.500× | ≤ 1.1× | **no**"),
        (
            Row("a", 2.0, 5.0, speedup=3),
            "a | 2.00 s | 5.00 s | 2.50× faster | ≥ 3× faster | **no**",
        ),
        (Row("a", 2048, 1024, unit="bytes"), "a | 2.0 KiB | 1.0 KiB | 2.00× |  | "),
        (Row("a", note="not run", speedup=3), "a | not run |  |  | ≥ 3× faster | "),
    ],
)
def test_a_row_is_judged_against_its_target(row, line):
    assert table([row]).splitlines()[2] == f"| {line} |"


def test_allocations_are_counted_exactly():
    assert allocated(lambda: torch.empty(1000)[:250].clone()) == (5000, 1000)


def test_the_memory_targets_hold():
    at_rest = memory.at_rest("a layer", wide(10**6), 3)
    assert at_rest.met and at_rest.measured >= 5 * 4 * 10**6
    few, many = memory.in_predict(1000, 2, 12)
    assert few.met and many.met and few.measured >= 4 * 10**6


def test_a_missing_peer_is_named(monkeypatch):
    for module in ("torch_uncertainty.methods", "lightning_uq_box.uq_methods"):
        monkeypatch.setitem(sys.modules, module, None)
    rows = list(peers.measure(cnn))
    assert len(rows) == 6
    assert all(row.met is None and "is not installed" in row.note for row in rows)


def test_growth_is_measured_against_the_step_before():
    rows = list(growth._steps("work", "draws", (10, 100, 1000), (1.0, 10.0, 300.0)))
    assert [row.ratio for row in rows] == [1, 3]


def test_a_predictor_costs_no_likelihood():
    rows = {row.work: row for row in options.measure(epochs=4, seeds=2, draws=2)}
    assert rows["A `Predictor`: test NLL"].ratio == pytest.approx(1)
    assert rows["bfloat16 deviations: their memory"].ratio == 0.5


def test_the_command_prints_and_saves_the_chosen_groups(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(training.measure, "__defaults__", (16, 2))
    command.main(["--only", "training", "--output", str(tmp_path / "speed.md")])
    printed = capsys.readouterr().out
    assert printed == (tmp_path / "speed.md").read_text(encoding="utf-8")
    assert printed.count("\n|") == 2 and "Training a CNN on 16 images" in printed
