"""What the roles share: config, networks, TD maths, and the segment and weight formats."""
