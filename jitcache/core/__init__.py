"""What every layer shares: plain records, the table of C++ types, settings, the log, deadlines and small utilities."""
