"""Grids of runs over seeds and folds, and the tables that compare them."""
