"""Cross-validation and studies: plan many runs, execute them in parallel, and report them."""
