"""pytest's side of the child processes: starting, admitting, watching and ending them."""
