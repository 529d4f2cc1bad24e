"""The stages of the network recipe, and what they share."""
