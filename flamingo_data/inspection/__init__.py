"""Answers questions about data before it is trained on."""
