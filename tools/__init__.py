"""Programs for working on nestsave. They are not installed with it."""
