"""Stage 4: turns the workers' tokens into text, reasoning and tool calls."""
