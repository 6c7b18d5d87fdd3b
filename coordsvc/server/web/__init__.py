"""The HTTP port: the status page and the metrics."""
