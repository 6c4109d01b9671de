"""Presenting results as terminal text, tables and HTML pages. No result depends on this package."""
