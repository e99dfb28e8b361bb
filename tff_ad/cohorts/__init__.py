"""From files on disk to the examples that each client holds."""
