"""What each `baton` command does, one file a command."""
