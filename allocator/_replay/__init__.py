"""Read allocation traces and drive the real allocator through them."""
