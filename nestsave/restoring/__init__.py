"""Put a file's values into a live target, or into a copy of a template."""
