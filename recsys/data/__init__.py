"""Ids, features, the schema, the event store and its splits."""
