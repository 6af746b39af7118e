"""Batched functions from windows to network inputs, and the pipeline that applies them."""
