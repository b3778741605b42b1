"""The OpenAI routes, and those for health and status."""
