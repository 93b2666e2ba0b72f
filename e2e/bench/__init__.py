"""The benchmark. e2e/bench/run starts it."""
