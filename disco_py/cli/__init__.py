"""The `disco` command. Each module adds its commands and imports what they need only when run."""
