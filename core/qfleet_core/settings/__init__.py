"""Settings: their type, and how they are read from files, command lines and import paths."""
