"""Names a back end's arithmetic by what it computes at start."""
