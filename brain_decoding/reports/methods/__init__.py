"""The Methods text, from what a condition's runs recorded. Each module writes one paragraph."""
