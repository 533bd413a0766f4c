"""Make the test vectors that spec/vectors lacks. Those that it has are frozen."""
