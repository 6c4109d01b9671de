"""Dataset readers. Each converts one format to a `DataSource`."""
