"""Subagents: each is one turn of a thread of its own, with no more authority than its parent."""
