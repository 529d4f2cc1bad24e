"""The statistical recipe: warm-up, the search for a mode, collection and calibration."""

# Reading importance ratios

#: Below the first k̂ an approximation is close, and below the second usable (Yao et al., 2018).
GOOD_PARETO_K, USABLE_PARETO_K = 0.5, 0.7
#: With this effective share the ratios are nearly equal, and k̂ describes only the far tails.
EVEN_WEIGHTS_SHARE = 0.9
