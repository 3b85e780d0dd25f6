"""What any notebook gets: the cell magic, the live panel, the explorer, and rendering as HTML."""
