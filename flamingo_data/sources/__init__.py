"""Bytes to records: tars, manifests and Energon folders, their shard lists and sizes. It imports no torch."""
