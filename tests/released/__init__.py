"""What release 0.1.0 did, recorded with its own code. These tests use public names only."""
