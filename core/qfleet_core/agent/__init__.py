"""An agent's parts: an input layer, a torso, a head and a target rule."""
