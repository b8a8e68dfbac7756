"""What the tests and the benchmarks share: real servers, small models, and ways to break them."""
