"""What the Responses and Messages dialects share. Each is a chat with one choice."""
