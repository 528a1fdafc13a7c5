"""The engine: plan, lanes, mixing, pool, state, ranks and statistics. It knows no task."""
