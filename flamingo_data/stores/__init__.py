"""Reads bytes from local files, HTTP, the hub, object stores and pipes, with retries. It imports no torch."""
