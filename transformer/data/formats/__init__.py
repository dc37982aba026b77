"""One reader for each file format. `files` picks among them."""
