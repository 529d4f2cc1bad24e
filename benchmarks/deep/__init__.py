"""SWAG and its rivals on images. Run ``python -m benchmarks.deep --help``."""
