"""Statements that show values in eager and compiled code alike."""
