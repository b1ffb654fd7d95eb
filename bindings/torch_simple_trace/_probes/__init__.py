"""Probes: statements that print or log values in both eager and compiled code."""
