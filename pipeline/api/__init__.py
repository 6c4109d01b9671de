"""The public Python API, which `pipeline` exports. The commands call the same functions."""
