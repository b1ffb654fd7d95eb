"""The one-call checks, each of which answers one question about a model."""
