"""The transformer, and the record of each of its parameters."""
