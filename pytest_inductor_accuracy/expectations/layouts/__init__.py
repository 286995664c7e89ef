"""One module for each way of arranging the files in a folder of expectations."""
