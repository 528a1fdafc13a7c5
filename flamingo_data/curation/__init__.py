"""Chooses and changes a source's samples as they are used: fields, conditions, lists of keys and joined tables."""

from flamingo_data.curation.steps import Curation

__all__ = ["Curation"]
