"""OpenFlamingo's data interface: a thin adapter from `args` to the engine."""
