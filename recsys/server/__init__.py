"""The HTTP API, and a page to explore the model."""
