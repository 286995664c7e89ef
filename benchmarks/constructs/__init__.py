"""Small models with control flow, random draws, custom operators and quantised weights."""
