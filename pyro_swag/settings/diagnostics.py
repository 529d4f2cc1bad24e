"""Settings of `diagnose`. `benchmarks/diagnostics.py` measures the error rates that they give."""

#: The false-alarm rate allowed to each of the three tests: drift, modes and shape.
LEVEL = 0.002
#: SciPy's kurtosis test is not valid for fewer snapshots.
MIN_SNAPSHOTS = 20
#: Snapshots that are worth fewer independent ones show nothing about their shape.
MIN_ESS = 8
#: A leading direction counts as slow if its effective sample size is this many times below the
#: typical one. The slowest of many directions is several times slower by chance.
SLOW_DIRECTION_RATIO = 10
#: The p-value that the end of a run must reach to count as settled. A shorter run hides more
#: drift, so it has to pass by a wide margin.
SETTLED_LEVEL = 0.05

#: How many principal directions, standardised ones and random ones are tested. Each one more
#: costs all the tests some power, since their p-values are adjusted for the number.
MAX_PRINCIPAL, NUM_STANDARDISED, NUM_RANDOM = 64, 4, 16

#: The drift test reads this many of the slowest frequencies, where an AR(1) filter fits best.
FREQUENCIES = 24
#: Decay times of the early transients, as shares of the run.
TRANSIENTS = (1 / 6, 1 / 30)
#: Memory longer than this share of the run counts as drift; a random walk would otherwise pass.
LONGEST_MEMORY = 1 / 8
#: Hundreds of pooled columns would detect any small error in the AR(1) filter.
POOLED_TOLERANCE = 1.2
#: A spread that changes by a smaller factor between the halves of a run does not matter.
SMALLEST_SPREAD_CHANGE = 1.1

#: Snapshots in the moving average that brings out clusters with rare switches between them.
SMOOTHING = 5
#: Fewer snapshots than this share, after a jump, are outliers and not a mode.
SMALLEST_MODE_SHARE = 0.05
#: The slowest directions that are tried for clusters, and the steps of the search for others.
NUM_SLOW, SEARCH_STEPS = 2, 20

#: Hundreds of pooled columns would detect an excess kurtosis too small to matter.
SMALLEST_POOLED_KURTOSIS = 0.2
#: On Gaussian samples of 100 to 400, the far tails of the kurtosis test are this much too long.
LIGHT_TAIL_SLACK, HEAVY_TAIL_SLACK = 1.15, 1.04

#: A run with fewer snapshots is told that the tests find only gross faults.
SHORT_RUN = 100
#: Above this correlation of neighbours, the snapshots are worth under a third of their number.
HIGH_CORRELATION = 0.5
#: 95% intervals that hold less of the later iterates miss three times as often as they should.
LOW_COVERAGE = 0.85
#: Below this share, most of the variance lies outside the span of the stored deviations.
LOW_CAPTURE = 0.5
