"""What is known of chips, models and the pinned engine."""
