"""Training runs, their folders, and what can be done with a finished one."""
