"""OpenAI's completions and chat formats: bodies to requests, responses to JSON. No I/O."""
