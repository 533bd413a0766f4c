"""Checkpoints that the ranks of a distributed job write together."""
