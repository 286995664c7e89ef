"""What a run leaves behind, and what it shows in the terminal."""
