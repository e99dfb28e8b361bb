"""Aggregation rules, each a `tff.aggregators.WeightedAggregationFactory`."""
