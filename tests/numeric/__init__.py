"""One table of numeric cases, checked against PyTorch on every target."""
