"""A default fit of sixteen hard posteriors, beside the NUTS of NumPyro and of nutpie."""

import argparse
import statistics
from pathlib import Path

import torch

from benchmarks import nuts
from benchmarks.hard_models import CASES, LOOPS, load
from benchmarks.markdown import markdown
from benchmarks.timed_fit import error_cell, is_accurate, timed, worst
from pyro_swag import AutoSWAG

PEERS = {"NumPyro": nuts.run_numpyro, "nutpie": nuts.run_nutpie}


def measure(case, seeds, peers):
    """A row of the table, whether every fit was right, and the time over each peer's."""
    fits = [timed(seed, AutoSWAG(case.model(), progress=False).fit) for seed in range(seeds)]
    errors = [case.guide_errors(fit.guide) for fit in fits]
    seconds, ratios = statistics.median(fit.seconds for fit in fits), {}
    row = {
        "Case": case.name,
        "Default fit": error_cell(errors),
        "Source": ", ".join(sorted({fit.guide.report.source for fit in fits})),
        "Warned": sum(fit.has_warned for fit in fits),
        "Its Gaussian": error_cell(case.guide_errors(f.guide.variant("gaussian")) for f in fits),
        "Seconds": f"{seconds:.1f}",
    }
    for name in peers:
        draws, taken = PEERS[name](case.numpyro_model())
        ratios[name] = seconds / taken
        row[name] = error_cell([worst(case.errors(case.quantities(draws)).values())])
        row[f"Time over {name}'s"] = f"{ratios[name]:.2f}"
    return row, is_accurate(*worst(errors)), ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds hard/ and loops/")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="cases whose name contains this")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.peers:
        nuts.start()
    cases, results = [load(options.data, name) for name in CASES if options.only in name], []
    # The first fit in a process imports parts of torch, which is no part of any one fit.
    timed(0, AutoSWAG(cases[0].model(), check=False, progress=False).fit)
    for case in cases:
        results.append(measure(case, options.seeds, options.peers))
        print(*results[-1][0].values(), sep=" | ", flush=True)
    rows, rights, ratios = zip(*results, strict=True)
    print(f"\n{markdown(rows)}\n\nRight at every seed: {sum(rights)} of {len(cases)}")
    for name in options.peers:
        found = [r[name] for r, c in zip(ratios, cases, strict=True) if c.builder not in LOOPS]
        if found:
            middle = statistics.median(found)
            print(f"Without loops, time over {name}'s: median {middle:.2f}, most {max(found):.2f}")


if __name__ == "__main__":
    main()
