"""A request's sampling rules, as workers apply them when they generate and when they replay."""
