"""Tables: one reader each for JSON, CSV and Parquet, and how a row becomes a record like a tar's."""
