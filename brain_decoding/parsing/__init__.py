"""Parse configs and options, and present errors, for all interfaces."""
