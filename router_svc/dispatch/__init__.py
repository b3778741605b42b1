"""Stage 3: queues a resolved request, places it on workers, and retries it when one is lost."""
