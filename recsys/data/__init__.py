"""Tables, ids, features, histories and splits."""
