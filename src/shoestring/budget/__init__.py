"""Clocks, schedules, FLOP counts and prices: how a budget is measured and spent."""
