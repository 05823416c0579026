"""On-device masking, and the losses."""
