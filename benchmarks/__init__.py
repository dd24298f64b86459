"""Speed and memory, measured beside a peer in one run.

Run `python -m benchmarks [name ...]` on an idle machine.
"""
