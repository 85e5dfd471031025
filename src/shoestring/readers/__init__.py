"""From whatever the user keeps to documents."""
