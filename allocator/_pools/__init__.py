"""The state of allocators, pools, budgets and contexts."""
