"""What the router's API shares with `kvrelay batch`, which writes the same replies itself."""
