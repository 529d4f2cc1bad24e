"""ArviZ export, iterate diagnostics, comparison and plots."""
