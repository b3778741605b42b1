"""A chat: from messages and tools to a prompt, and from a reply's text to its parts."""
