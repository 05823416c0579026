"""Text to token store to rows. NumPy on the host; imports neither JAX nor robertax."""
