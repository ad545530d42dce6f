"""The suites of tools/bench/run."""
