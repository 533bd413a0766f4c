"""Objects to and from a schema and untyped nodes; paths and patterns. No I/O."""
