"""How long a read takes: turning costs into seconds, and showing its progress."""
