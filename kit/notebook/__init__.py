"""What runs in or around a notebook: widgets, the live panel, parameters and rendering."""
