"""The examples that generate text and that train."""
