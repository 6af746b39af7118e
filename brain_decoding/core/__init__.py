"""The types that all layers share. Importing them imports neither torch nor Lightning."""
