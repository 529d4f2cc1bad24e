"""What to do about each fault of the iterates, in terms of what the user controls."""

from ...fitting.options import FitOptions
from .evidence import MIN_SNAPSHOTS
from .findings import Finding

#: A run with fewer snapshots is told that the tests find only gross faults.
SHORT_RUN = 100
#: Above this correlation of neighbours, the snapshots are worth under a third of their number.
HIGH_CORRELATION = 0.5
#: 95% intervals that hold less of the later iterates miss three times as often as they should.
LOW_COVERAGE = 0.85
#: Below this share, most of the variance lies outside the span of the stored deviations.
LOW_CAPTURE = 0.5

_COLLECT_LONGER = (
    f"Collect for longer. The tests need {MIN_SNAPSHOTS} snapshots, and find much more "
    f"with {SHORT_RUN}."
)
#: For a collector, whose user wrote the training loop. `benchmarks/deep/drift.py` measures the
#: advice for drift: change it only together with those measurements.
_FOR_COLLECTORS = {
    "few": (_COLLECT_LONGER,),
    "untraced": (
        "Collect only the tensors that train, with params=[...], so that the trace falls on them.",
    ),
    "collapsed": (
        "Use minibatches, and hold the learning rate at a higher constant value while collecting. "
        "Check that the optimiser takes steps between snapshots.",
    ),
    "correlated": (
        "Collect for longer and less often, or raise the learning rate to move faster.",
    ),
    "drift": (
        "Call tune() on validation rows. In our benchmarks it lowered the NLL by a quarter where "
        "the network overfitted, and by 1% to 2% elsewhere.",
        "Collect later only if the validation loss was still falling while you collected. That "
        "then lowered the NLL by 8% to 15%, but otherwise raised it by 6% to 38%.",
        "Combine independent runs with MultiSWAG. Three runs lowered the NLL by 1% to 8%.",
    ),
    "modes": ("Lower the learning rate to stay in one mode, and cover several with MultiSWAG.",),
    "tails": ("Lower the learning rate, enlarge the batches or clip the gradients.",),
    "shape": ("Lower the learning rate. If the run visits several modes, use MultiSWAG.",),
}


def for_collector(finding: Finding) -> list[str]:
    advice = list(_FOR_COLLECTORS.get(finding.fault, ()))
    start = finding.settled_from
    if start is not None and finding.fault == "drift":
        return [f"Collect later: from snapshot {start} on, no drift is found."]
    if start is not None:
        return [f"The run changed cluster once, at snapshot {start}. Collect later.", *advice]
    return advice


def for_statistical_guide(finding: Finding, options: FitOptions) -> list[str]:
    """The guide chooses its own rate unless it is given one, so only then is the rate blamed."""
    sets_rate = options.lr is not None or options.optim is not None
    lower = ["Lower the learning rate that you set."] * sets_rate
    longer = ["Raise num_snapshots or every, so that the snapshots cover a longer run."]
    several = ["If the posterior has several modes, cover them with AutoMultiSWAG."]
    return {
        "few": longer,
        "correlated": longer,
        "collapsed": ["Give the data in minibatches, whose noise keeps the iterates moving."],
        "drift": ["Raise warmup_steps, so that the run settles before its first snapshot."],
        "modes": several + lower,
        "shape": several + lower,
        "tails": lower,
    }.get(finding.fault, [])


def for_network_guide(finding: Finding) -> list[str]:
    """A network's iterates are never Gaussian for long, so their shape calls for no action."""
    return {
        "collapsed": ["Give the data in minibatches, whose noise keeps the iterates moving."],
        "drift": [
            "For better predictions, combine independent runs with AutoMultiSWAG.",
            "Raise epochs only if that improves the score on held-out rows. On a network that "
            "overfits, later snapshots predict worse.",
        ],
    }.get(finding.fault, [])


def refinements(
    count: int, lag_one: float, coverage: float, captured: float, rank: int
) -> list[str]:
    """Ways to improve a collector's run that has settled."""
    advice = []
    if count < SHORT_RUN:
        advice.append(f"Under {SHORT_RUN} snapshots show only gross faults. Collect more.")
    if lag_one > HIGH_CORRELATION:
        advice.append(
            f"Neighbouring snapshots have correlation {lag_one:.2f}, so the stored deviations "
            "repeat each other. Collect less often."
        )
    if coverage < LOW_COVERAGE:
        advice.append("Later iterates often leave the fitted intervals. Collect for longer.")
    if captured < LOW_CAPTURE:
        advice.append(
            f"Most of the variance lies outside the span of rank {rank}, where only the diagonal "
            "describes it. Raise the rank if correlations matter and memory allows."
        )
    return advice
