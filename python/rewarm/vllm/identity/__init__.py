"""Which model and which content a block belongs to. What has no such name is not kept."""
