"""The prelude against eager PyTorch."""
