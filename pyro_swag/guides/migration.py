"""Reading the guides that earlier format versions saved."""

from typing import Any


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """An `AutoSWAG`'s state in the current format. Only version 1 has the field ``progress``."""
    if "progress" not in state:
        return state
    state = dict(state)
    progress, point, steps = (state.pop(key) for key in ("progress", "iterate", "steps"))
    unfinished = None
    if progress is not None:
        size = len(progress["point"]) - sum(entry["value"].numel() for entry in state["params"])
        is_collecting = progress["moments"]["count"] > 0
        fit = {
            "point": progress["point"][:size],
            "params": progress["point"][size:],
            "step": progress["step"],
            "moments": progress["moments"] if is_collecting else None,
            "reached_mode": progress["reached_mode"],
            "memo": {"rule": progress["rule"]},
        }
        unfinished = {"state": fit, "fingerprint": progress["fingerprint"]}
    iterate = None if point is None else {"point": point, "steps": steps}
    return {**state, "unfinished": unfinished, "serving": None, "iterate": iterate, "learner": None}
