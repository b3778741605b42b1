"""`kvrelay verify`."""
