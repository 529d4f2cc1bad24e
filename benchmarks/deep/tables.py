"""Markdown tables of results over seeds."""

from collections.abc import Sequence

import pandas as pd

from ..markdown import markdown

#: Each score's heading, factor and decimal places.
FORMATS = {
    "accuracy": ("Accuracy, %", 100, 2),
    "nll": ("NLL", 1, 4),
    "ece": ("ECE", 1, 3),
    "brier": ("Brier", 1, 4),
    "auroc": ("AUROC, entropy", 1, 3),
    "auroc_information": ("AUROC, mutual information", 1, 3),
    "nll_change": ("Change in NLL", 1, 5),
}


def mean_and_spread(values: pd.Series, places: int) -> str:
    if values.isna().all():
        return ""
    spread = f" ± {values.std():.{places}f}" if len(values) > 1 else ""
    return f"{values.mean():.{places}f}{spread}"


def summary(results: pd.DataFrame, by: str, scores: Sequence[str]) -> str:
    """The mean and standard deviation of each score, for each value of the column `by`."""
    rows = []
    for name, group in results.groupby(by, sort=False):
        rows.append({by.capitalize(): str(name)})
        for score in scores:
            heading, factor, places = FORMATS[score]
            rows[-1][heading] = mean_and_spread(factor * group[score], places)
    return markdown(rows)
