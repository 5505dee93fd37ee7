"""From a query to ranked moments, in the picture and in speech."""
