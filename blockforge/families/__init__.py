"""What released models compute and how they store it: tables, and a small interpreter."""
