"""Request records, metrics and the status page."""
