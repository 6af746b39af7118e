"""Readers that convert files to scans, with one module per format."""
