"""A worker's side: all that touches the KV cache or its device."""
