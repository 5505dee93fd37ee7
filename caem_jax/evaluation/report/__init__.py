"""Tables and plots, from what runs have saved."""
