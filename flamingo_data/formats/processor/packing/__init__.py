"""Packed rows for a processor's model: which models keep examples apart, and the positions that they need."""
