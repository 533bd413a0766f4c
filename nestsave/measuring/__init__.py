"""Read the tensors of checkpoints in any format, to summarise or compare their numbers."""
