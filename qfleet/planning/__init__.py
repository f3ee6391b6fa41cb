"""From what a user asked for to a complete, checked plan."""
