"""The LightningDataModule: from samples to batches of windows."""
