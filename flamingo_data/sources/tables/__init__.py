"""Tables as spreadsheets, Windows and data tools save them."""

from flamingo_data.sources.tables.reading import Column, read_table
from flamingo_data.sources.tables.rows import TableRow, column_name

__all__ = ["Column", "TableRow", "column_name", "read_table"]
