"""Metrics, confidence intervals, significance tests and the confound analysis."""
