"""Showing events to a person: as lines, as JSON, or in a live panel."""
