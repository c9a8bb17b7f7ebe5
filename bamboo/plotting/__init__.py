"""Charts and image grids, drawn with Pillow and saved as PNG and SVG."""
