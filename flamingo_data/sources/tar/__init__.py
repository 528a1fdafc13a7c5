"""WebDataset tars: their members, how those are grouped into records, and how a tar is entered at any byte."""
