"""The plug-in's settings, and what it needs of vLLM's configuration."""
