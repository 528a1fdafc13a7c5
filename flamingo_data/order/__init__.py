"""Pure functions of integers that say what is read when. Saved states depend on them, so their values never change."""
