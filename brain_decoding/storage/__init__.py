"""Files on disk: atomic writes, the cache, locks, tables and JSON."""
