"""The one data model: what agents report, and the table that it is stored in. No torch."""
