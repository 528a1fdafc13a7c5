"""Tables as spreadsheets, Windows and data tools save them."""

from flamingo_data.shards.tables.reading import Column, read_table
from flamingo_data.shards.tables.rows import Row, column_name

__all__ = ["Column", "Row", "column_name", "read_table"]
