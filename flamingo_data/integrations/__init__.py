"""Thin adapters from `Loader` to other projects' training code. Each imports its framework only when it is used."""
