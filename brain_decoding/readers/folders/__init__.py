"""Build manifests from directories, with one module per layout."""
