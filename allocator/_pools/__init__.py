"""Pools: every decision that is not a cache hit.

What all pools share, per device:  streams, fence, captures, parking, device.
What a pool is:                    pool, ledger, heap, novelty, graph_memory, lifetime.
Where its memory comes from:       store, segments, expandable.
What happens on a miss:            request, growth, recovery, release, predecessors, explanation.
How it meets CuPy:                 binding, hooks, watch, switching, capturing, cross_stream.
"""
