"""Start-up, the mesh, sharding rules and a table of chips."""
