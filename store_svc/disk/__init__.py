"""The disk tier: blocks that are evicted from memory go to files, and come back for a hold."""
