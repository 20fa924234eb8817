"""Serving more blocks than fit on the device: their weights wait in the host's memory or on disk, as in FlexGen."""
