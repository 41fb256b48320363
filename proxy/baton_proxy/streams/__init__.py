"""What a stream of events means, and how it goes on after its engine has died. No I/O."""
