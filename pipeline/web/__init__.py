"""The HTTP server and the labeling page."""
