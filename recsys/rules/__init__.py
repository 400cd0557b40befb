"""Business rules: which items a list may hold, and how many of a kind."""
