"""Tool calls, reasoning and structured output, in each model's own format and apart from any one HTTP API."""
