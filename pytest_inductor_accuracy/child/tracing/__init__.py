"""Records a cell's footprint, in its child."""
