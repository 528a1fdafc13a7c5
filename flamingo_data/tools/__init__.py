"""What the commands do: convert, extract features, validate, preview, and the demo."""
