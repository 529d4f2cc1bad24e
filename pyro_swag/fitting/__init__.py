"""The stages of a fit, one to a file, and the recipes that list them."""
