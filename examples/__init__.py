"""Programs to read and to run. The benchmarks and tests import parts of them."""
