"""Reading a Pyro model: its sites, its data, and its log density as a flat function."""
