"""Memories: preferences that outlast a thread."""
