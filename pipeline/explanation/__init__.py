"""Why agents did what they did: their decisions as a table, and as a page."""
