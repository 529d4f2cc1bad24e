"""Every threshold that decides a result, by area, each with its reason or source."""
