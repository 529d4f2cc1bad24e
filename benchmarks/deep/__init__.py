"""The SWAG poster's experiments on images. Run ``python -m benchmarks.deep --help``."""
