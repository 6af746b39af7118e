"""LightningModules and their solvers."""
