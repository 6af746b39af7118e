"""Acquisition matching: make how a sample was acquired independent of its label.

Only `run_length` imports torch, so that `inspect` can use the other modules.
"""
