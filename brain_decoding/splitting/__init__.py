"""Training, validation and test splits, and cross-validation folds, that keep groups whole."""
