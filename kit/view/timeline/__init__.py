"""The timeline: one layout, drawn as a figure and as a canvas."""
