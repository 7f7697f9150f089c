"""What the tests and the benchmarks share: real nodes, made-up models and llama.cpp's own files.

It lies beside the benchmarks, so that each runs as a plain script. pytest's `pythonpath` names that
folder. Nothing here imports a test or a benchmark.
"""
