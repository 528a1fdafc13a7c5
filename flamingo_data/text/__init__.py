"""Text: parsing, markers, tokenising, labels and cleaning."""
