"""The scheduler's side: what to load, store and announce. Nothing here waits."""
