"""The benchmarks behind `expertly bench`."""
