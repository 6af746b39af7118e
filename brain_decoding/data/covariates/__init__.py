"""`data.adjust_for`: covariates that are removed with coefficients from the training samples."""
