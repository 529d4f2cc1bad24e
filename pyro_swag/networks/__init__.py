"""SWAG for plain PyTorch networks: collection, prediction and tuning."""
