"""What crosses between processes: tickets, messages and their signatures. No torch."""
