"""Plans a run's order, saves its position, and resumes it, also after a change."""
