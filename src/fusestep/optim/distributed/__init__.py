"""The collectives of a step whose parameters are spread over several ranks."""
