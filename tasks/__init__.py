"""The built-in tasks, installed as `tff_ad.tasks`."""
