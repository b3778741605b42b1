"""What to compute next, and for whom. Nothing here touches a tensor or the event loop."""
