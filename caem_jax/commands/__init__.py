"""The commands: flags in, one call of the API, printing out. They load heavy libraries only when they run."""
