"""Stage 2: checks a request, and resolves its prompt, sampling and grammar."""
