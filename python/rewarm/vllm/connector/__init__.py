"""The classes that vLLM creates in its scheduler and in each worker.

The connector has three layers, each a subclass of the one before: `serving` for speed, `content`
for what a request brings, and `offloading` for the model's identity.
"""
