"""Reading PTX: its functions and instructions, and what a kernel may write."""
