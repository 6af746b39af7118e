"""Checkpoints and run directories: their format, their privacy and their migrations."""
