"""What all pools on a device share: fences, captures, deferred frees and waits."""
