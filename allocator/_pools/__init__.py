"""Pools: every decision that is not a cache hit.

What all pools share, per device:  streams, fence, captures, parking, device.
What a pool is:                    pool, heap, novelty, segments, expandable.
What happens on a miss:            request, growth, recovery, release, explanation.
How it meets CuPy:                 binding, hooks, patches, capturing.
"""
