"""Parquet shards. pyarrow reads the footer and the small columns; images and texts are streamed from their pages."""

from flamingo_data.sources.rows.parquet.source import ParquetSource

__all__ = ["ParquetSource"]
