"""The fast path of an operation for one kind of chip, beside its plain reference."""
