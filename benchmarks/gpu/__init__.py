"""`python -m benchmarks.gpu`: is the engine right on this host, and does it keep the GPU busy?

It needs no Ray, no DuckDB and no download. On a CPU, or on the tests' simulated GPU, it runs at a
small size. It exits with 1 if a check fails, or cannot run though its packages are installed.
"""
