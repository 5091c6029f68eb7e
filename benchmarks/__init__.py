"""Timings against peers: ``make bench``."""
