"""All that this package knows of the private parts of Dynamo and Inductor."""
