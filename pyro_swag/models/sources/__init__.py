"""The three ways in which data reach a model: all at once, through a plate, or from a loader."""
