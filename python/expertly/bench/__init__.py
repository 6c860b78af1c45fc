"""The benchmarks behind `expertly bench`. They use the public interface, as a caller would."""
