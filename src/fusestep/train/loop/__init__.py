"""A small training loop: the user's body takes the step, and this keeps the cadence."""
