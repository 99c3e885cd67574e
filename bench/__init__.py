"""Benchmarks. Run them from the repository's root: make bench"""
