"""What is kept on disk: whole writes, tables, the cache, and a run's folder."""
