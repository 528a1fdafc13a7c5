"""Places to bytes: local files, HTTP, the hub, object stores and pipes, with their retries. It imports no torch."""
