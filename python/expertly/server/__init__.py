"""The HTTP server. Only `expertly serve` imports it."""
