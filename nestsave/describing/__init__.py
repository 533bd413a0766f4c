"""Say what a file holds, without reading tensor data."""
