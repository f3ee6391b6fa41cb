"""What roles exchange: the shape of an environment, transitions and compressed frames."""
