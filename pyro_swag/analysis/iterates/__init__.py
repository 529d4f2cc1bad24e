"""Statistics of the recorded iterates, which `diagnose` and the plots are built from."""
