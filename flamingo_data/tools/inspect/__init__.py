"""`flamingo-data inspect`: finds the data sets in a folder, and writes a config for them. It needs no torch."""
