"""The optimizers: checking, the guard, state, and the order of a step."""
