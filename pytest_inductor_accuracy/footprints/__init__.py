"""What a cell ran of torch's compiler, as data. Nothing here imports torch."""
