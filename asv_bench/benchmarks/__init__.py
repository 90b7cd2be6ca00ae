"""Benchmarks. Those on real data or against the yardstick need XSOILCNN_TEST_DATA, and skip without it."""
