"""Thin adapters from other projects' interfaces to `Loader`."""
