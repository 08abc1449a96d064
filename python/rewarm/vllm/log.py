"""The plug-in's logger."""

from vllm.logger import init_logger

# vLLM's handlers and levels apply only to loggers under its name.
logger = init_logger("vllm.rewarm")
