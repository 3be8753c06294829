"""Debug mode: launches that are waited for, and that run on copies of their arrays between guard bands."""
