"""What a terminal shows: a run's or a sweep's progress, and its summary."""
