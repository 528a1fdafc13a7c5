"""Data and helpers that several test files share."""
