"""Thin commands, and what they show."""
