"""Questions about a model that take one call."""
