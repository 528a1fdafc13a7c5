"""Answers questions about data before it is trained on: is it whole, is it enough, and what does a task make of it."""
