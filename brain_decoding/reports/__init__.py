"""HTML reports, tables, figures and console output."""
