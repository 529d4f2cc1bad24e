"""Lightning, Hugging Face and torch.distributed. Each module needs its own extra."""
