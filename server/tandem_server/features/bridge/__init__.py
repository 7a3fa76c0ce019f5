"""The daemon's side of a CommHub bridge: its tools, its senders' rights, and their proposals."""
